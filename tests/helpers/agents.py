"""A tiny model that calls tools, with tools and an environment for it, written as they are for TRL."""

import random
import signal
import sqlite3

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import get_json_schema

from tests.helpers import runs, stock_templates, tiny
from tests.helpers.fake_openenv import fake_openenv


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    if a == b:
        raise ValueError("no doubles")
    return a + b


class Ledger:
    """SQLite works only on its own thread, and signals only on the main one, so this tests where the methods run."""

    def __init__(self):
        self._database = sqlite3.connect(":memory:")
        self._database.execute("create table sums (value)")

    def reset(self, total, **row):
        self._database.execute("delete from sums")
        self.total, self.calls, self.sum = total, 0, 0
        return " please"

    def add(self, a: int, b: int) -> int:
        """Add two numbers.

        Args:
            a: The first.
            b: The second.
        """
        self.calls += 1
        self._database.execute("insert into sums values (?)", [add(a, b)])
        (self.sum,) = self._database.execute("select sum(value - ?) from sums", [self.total]).fetchone()
        return a + b

    def get_reward(self):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return self.sum


def busy(completions, **columns):
    return [len(messages) + len(messages[-1]["content"]) / 7 for messages in completions]


def calls_made(environments, **columns):
    return [each.calls / 3 for each in environments]


def rows(count, seed=0):
    rng = random.Random(seed)
    pairs = [(rng.randint(1, 4), rng.randint(1, 4)) for _ in range(count)]
    return [{"prompt": [tiny.user(f"sum {a} {b}")], "total": a + b} for a, b in pairs]


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def _dialogue(rng):
    messages = [tiny.user(f"sum {rng.randint(1, 4)} {rng.randint(1, 4)}" + rng.choice(["", " please"]))]
    for _ in range(rng.choice([0] + [1] * 7 + [2] * 4)):
        a, b = rng.randint(1, 4), rng.randint(1, 4)
        messages += [
            call(rng.choice(["add"] * 5 + ["mul"]), a=a, b=b) | {"reasoning_content": tiny.sentence(rng, 1, 2)}
        ]
        messages += [{"role": "tool", "content": rng.choice([str(a + b), str({"error": "no doubles"})])}]
    return [*messages, tiny.assistant(tiny.sentence(rng, 1, 3)) | {"reasoning_content": "done"}]


def make_agent(folder):
    """Under Qwen3's template, which drops earlier turns' reasoning. It makes up to two calls, and not all are good.

    Rounding gives each kind of CPU different weights. The rate decays so that all of them call about as often as the
    dialogues do. A test may count on that, but not on any one episode.
    """
    rng, tools = random.Random(0), [get_json_schema(add)]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=stock_templates.source("qwen3"))
    texts = [tokenizer.apply_chat_template(_dialogue(rng), tools=tools, tokenize=False) for _ in range(400)]
    alphabet, markers = pre_tokenizers.ByteLevel.alphabet(), ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    pieces = [piece for text in texts[:40] for piece in text.replace("<|", "<").replace(">", "<").split("<")]
    pieces = [line for piece in pieces for line in piece.translate(dict.fromkeys(b"0123456789", "\n")).split("\n")]
    backend.train_from_iterator(
        pieces, trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tokenizer.chat_template)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens([*markers, "<tool_response>", "</tool_response>"])
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 512, "initializer_range": 0.05}
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(folder, tokenizer=tokenizer, **sizes))
    optimizer, tokenizer.pad_token = torch.optim.AdamW(model.parameters(), 1e-2), "<|im_end|>"
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (400 - step) / 150))
    for first in range(0, 1600, 4):
        batch = tokenizer(texts[first % 400 :][:4], padding=True, return_tensors="pt")
        model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


def assert_plays_on_policy(model, out, *overrides):
    """Two GRPO steps on dialogues of two turns, which any model can play, with the trainer's log-probs throughout."""
    keys = {"trainer.max_steps": 2, "model.optim.lr": 1e-3, "model.grpo.length_params.max_length": 90}
    keys["model.grpo.sampling_params.end_strings"] = list("aeiost")
    with fake_openenv("text") as port:
        keys["model.grpo.environment"] = f"ws://127.0.0.1:{port}"
        runs.train("grpo", model, out, keys, *overrides, rows=tiny.prompt_rows(8), reward=busy)
    assert min(runs.series(out, "rollout/turns")) > 1.5 and max(runs.series(out, "rollout/logprob_gap")) < 1e-4
