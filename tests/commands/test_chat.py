"""`chat` against Transformers' templates and generation, and with answers that are scripted token by token."""

import io
import json
import os
import pty
import select
import signal
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import get_json_schema

from nemo_aligner import generate
from nemo_aligner.cli.main import main
from nemo_aligner.commands.chat import conversation
from nemo_aligner.commands.chat.watching import WatchedSampler
from nemo_aligner.models.source import ModelSource
from tests.helpers import agents, runs, stock_templates, tiny
from tests.helpers.tiny import assistant, user

LENGTH = "model.inference.length_params.max_length"
TOOLS = f"model.inference.tools=[{agents.__file__}:add]"
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'


class Typed(io.StringIO):
    def __init__(self, text, is_terminal):
        super().__init__(text)
        self.isatty = lambda: is_terminal


@pytest.fixture
def chat(monkeypatch, capsys):
    """Runs the command on typed text. The result also has the ids of each prompt that a model was given."""

    def run(model, text, *words, is_terminal=False):
        prompts, real = [], WatchedSampler._complete
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", Typed(text, is_terminal))
            patch.setitem(sys.modules, "readline", None)
            patch.setattr(WatchedSampler, "_complete", lambda x, y: prompts.append(y.prompt.tolist()) or real(x, y))
            status = main(["chat", "--model", str(model), *map(str, words)])
        return SimpleNamespace(status=status, prompts=prompts, **capsys.readouterr()._asdict())

    return run


@pytest.fixture
def script(monkeypatch):
    """Replaces the back end with one that gives these answers, at no token or several in a step."""

    def install(model, *answers, each_step=lambda decoding: None):
        tokenizer, answers = AutoTokenizer.from_pretrained(model), list(answers)

        class Scripted(conversation.LocalSampler):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.backend = self
                self.stop, self.busy, self.steps = arguments[-1], False, 0

            def add(self, work):
                (self.decoding,), self.busy = work, True
                self.left = tokenizer.encode(answers.pop(0) + "<|im_end|>", add_special_tokens=False)

            def step(self):
                self.steps += 1
                for _ in range(self.steps % 3):
                    if not self.decoding.done:
                        self.stop.extend(self.decoding, self.left.pop(0), 0.0)
                each_step(self.decoding)
                self.busy = not self.decoding.done

        monkeypatch.setattr(conversation, "LocalSampler", Scripted)

    return install


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 2048}
    return tiny.make_model(tmp_path_factory.mktemp("qwen"), tokenizer=stock_templates.tokenizer_for("qwen3"), **sizes)


@pytest.fixture(scope="module")
def talkers(tmp_path_factory):
    """Two models that write only letters, so that their answers can be read back."""
    folders = []
    for seed in range(2):
        folder = tiny.make_model(tmp_path_factory.mktemp("talker"), seed=seed, tie_word_embeddings=False)
        model, vocabulary = AutoModelForCausalLM.from_pretrained(folder), tiny.make_tokenizer().get_vocab()
        model.lm_head.weight.data[[id_ for x, id_ in vocabulary.items() if not (x.isascii() and x.isalpha())]] = 0
        model.lm_head.weight.data *= 5
        model.save_pretrained(folder)
        folders.append(folder)
    return folders


def templated(model, messages, **options):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def test_each_model_answers_from_its_own_history_as_transformers_does(chat, talkers):
    words = (
        "--base",
        talkers[1],
        "--system",
        "no cats",
        f"{LENGTH}=7",
        "model.inference.sampling_params.use_greedy=true",
    )
    result, expected = chat(talkers[0], "the dog\n\n  why \\\nred\n", *words), []
    histories = [[{"role": "system", "content": "no cats"}] for _ in talkers]
    for text in ("the dog", "  why \nred"):
        for role, folder, history in zip(("model", "base"), talkers, histories, strict=True):
            history.append(user(text))
            ids = templated(folder, history)
            assert result.prompts.pop(0) == ids
            new = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([ids]), max_new_tokens=7)
            history.append(assistant(answer := AutoTokenizer.from_pretrained(folder).decode(new[0, len(ids) :])))
            expected += [f"[{role}]", answer]
    assert result.status == 0 and result.out.splitlines() == expected and expected[1] != expected[3]
    assert result.err.count(f"cut off by {LENGTH}=7") == 4


def test_a_sampled_answer_is_generates(chat, talkers):
    rows = [{"prompt": [user("a cat")]}] * 2
    expected = [line["response"] for line in generate(talkers[0], rows, overrides={LENGTH: 9})]
    found = chat(talkers[0], "a cat\n/clear\na cat\n/exit\nunread\n", f"{LENGTH}=9").out.splitlines()
    assert found == expected and expected[0] != expected[1]


@pytest.mark.slow
def test_an_adapter_beside_the_base_that_it_names(chat, talkers, tmp_path):
    out = runs.train("sft", talkers[0], tmp_path, runs.LORA, {"model.optim.lr": 0.1, "trainer.max_steps": 2}).out
    tuned, start = (chat(each, "a\n", f"{LENGTH}=6").out for each in (out / "model", talkers[0]))
    assert chat(out / "adapter", "a\n", "--base", "auto", f"{LENGTH}=6").out == f"[model]\n{tuned}[base]\n{start}"
    assert tuned != start


def test_text_streams_in_whole_characters_and_commands_no_terminal(chat, script, llama, capsys):
    answer, pieces = (
        "né 你好 🙂 \x1b[2J\x1b]0;title\x07\r\x9b1m [bold]x[/bold] and so on,<|im_start|> 🙂🙂 for some time",
        [],
    )
    script(llama, answer, each_step=lambda _: pieces.append(capsys.readouterr().out))
    shown = chat(llama, "a\n").out
    assert "".join(pieces) + shown == (
        "né 你好 🙂 \\x1b[2J\\x1b]0;title\\x07\\r\\x9b1m [bold]x[/bold] and so on, 🙂🙂 for some time\n"
    )
    assert len(list(filter(None, pieces))) > 10


def test_tools_are_called_and_earlier_reasoning_is_left_to_the_template(chat, script, qwen):
    thought = "<think>\nlet me add\n</think>\n\n"
    script(qwen, thought + CALL, f"{thought}it is 3", CALL.replace("2", "1"), "sorry")
    result, tools = chat(qwen, "sum\nagain\n", TOOLS), [get_json_schema(agents.add)]
    assert result.out == "it is 3\nsorry\n"
    assert "let me add\n-> add(a=1, b=2)\n<- 3\nlet me add\n-> add(a=1, b=1)\n" in result.err
    assert "<- error: no doubles" in result.err
    reasoning = {"reasoning_content": "let me add"}
    history = [user("sum"), agents.call("add", a=1, b=2) | reasoning, {"role": "tool", "content": "3"}]
    history += [assistant("it is 3") | reasoning, user("again")]
    assert result.prompts[:3] == [templated(qwen, history[:end], tools=tools) for end in (1, 3, 5)]


@pytest.mark.parametrize("answers", [("so <tool_call>\n{oops\n</tool_call>", "well"), (CALL, CALL), ("",)])
def test_the_chat_goes_on_after_a_bad_call_an_unanswered_call_or_no_words(chat, script, qwen, answers):
    script(qwen, *answers, "fine")
    result = chat(qwen, "a\nb\n", TOOLS, "model.inference.max_turns=2")
    assert result.status == 0 and result.out.endswith("fine\n")
    assert ("cut off by model.inference.max_turns=2" in result.err) == (answers == (CALL, CALL))
    prompt = AutoTokenizer.from_pretrained(qwen).decode(result.prompts[-1]).partition("<|im_start|>user\na")[2]
    assert prompt.count("<tool_call>") == prompt.count("<tool_response>") == len(answers) - 1


def test_a_full_context_forgets_the_oldest_exchanges_and_keeps_the_system_message(chat, script, llama):
    script(llama, *"vwxyz")
    typed = f"a\n/system be good\nb\nc\n{'z' * 200}\nd\ne\n"
    result = chat(llama, typed, "model.encoder_seq_length=50", f"{LENGTH}=10", is_terminal=True)
    system = {"role": "system", "content": "be good"}
    assert result.prompts[1] == templated(llama, [system, user("b")]) and max(map(len, result.prompts)) <= 40
    assert result.prompts[-1] == templated(llama, [system, user("d"), assistant("y"), user("e")])
    assert "the context is full" in result.err and "not sent: the prompt has" in result.err and result.status == 0
    assert chat(llama, "z" * 200, "model.encoder_seq_length=64").status == 2


def slow(seconds: float) -> str:
    """Wait, while the user presses Ctrl-C.

    Args:
        seconds: How long.
    """
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(seconds)
    return "late"


def test_ctrl_c_drops_an_exchange_in_a_terminal_and_quits_in_a_pipe(chat, script, qwen):
    def interrupt(decoding):
        if len(decoding.tokens) > 40 and not decoding.cancelled:
            signal.raise_signal(signal.SIGINT)

    script(qwen, "yes", "z" * 90, "no", each_step=interrupt)
    result = chat(qwen, "a\nb\nc\n", is_terminal=True)
    assert result.status == 0 and result.out.count("z") < 45 and result.out.endswith("z\nno\n")
    assert result.prompts[-1] == templated(qwen, [user("a"), assistant("yes"), user("c")])
    script(qwen, "z" * 90, each_step=interrupt)
    assert chat(qwen, "a\nb\n").status == 130

    script(qwen, '<tool_call>\n{"name": "slow", "arguments": {"seconds": 30}}\n</tool_call>', "no")
    result = chat(qwen, "a\nb\n", f"model.inference.tools={__file__}:slow", is_terminal=True)
    assert result.out == "no\n" and "(stopped" in result.err and "late" not in result.err


def test_a_model_without_a_template_is_prompted_as_in_training(chat, gpt2, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": [user("a cat"), assistant("no")]}])
    result = chat(gpt2, "a cat\n", f"{LENGTH}=3")
    assert result.status == 0 and "has no chat template" in result.err
    assert main(["inspect", "sft", "--model", str(gpt2), "--train", str(rows), "--json"]) == 0
    (trained,) = json.loads(capsys.readouterr().out)["sequences"]
    assert AutoTokenizer.from_pretrained(gpt2).decode(result.prompts[0]) + trained["trained"][0] == trained["text"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--base", "auto"], "does not say what it was trained from"),
        ([TOOLS], "writes no tool calls"),
        (["trainer.devices=2"], "serve generate"),
        (["model.inference.environment=game.py:Game"], "no environment"),
        ([f"{LENGTH}=999"], "no room for a prompt"),
        (["--system", "z" * 300], "leaves no room"),
    ],
)
def test_a_mistake_is_refused_before_weights_load(chat, llama, monkeypatch, words, message):
    monkeypatch.delattr(ModelSource, "load")
    result = chat(llama, "a\n", *words)
    assert (result.status, result.out) == (2, "") and message in result.err


@pytest.mark.slow
def test_in_a_real_terminal(talkers):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = runs.start_command("chat", "--model", talkers[0], f"{LENGTH}=200", **streams)

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 1)
        return seen

    try:
        read_until(b"\n> ")
        os.write(ours, b"never sent")
        read_until(b"sent")
        time.sleep(0.5)  # readline misses a signal that comes while it is busy
        process.send_signal(signal.SIGINT)
        read_until(b"> ")
        os.write(ours, b"a cat\n")
        read_until(b"\n")
        os.read(ours, 1)
        process.send_signal(signal.SIGINT)
        assert b"(stopped" in read_until(b"> ")
        os.write(ours, b"a dog\n")
        assert b"(cut off" in read_until(b"> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
