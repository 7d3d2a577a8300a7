"""The loop of `chat`: reads the user's messages and commands, and has each model answer."""

import io
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from threading import Event

from nemo_aligner.commands.chat.conversation import Conversation
from nemo_aligner.commands.chat.screen import Screen
from nemo_aligner.commands.chat.settings import ChatSettings
from nemo_aligner.commands.chat.watching import AnswerStopped
from nemo_aligner.commands.evaluation.finished_run import Start, start_of
from nemo_aligner.commands.language_model import LanguageModel
from nemo_aligner.config.load import load_settings
from nemo_aligner.config.overrides import Override
from nemo_aligner.console import is_first_process, speak
from nemo_aligner.data.records import as_messages
from nemo_aligner.errors import InputError
from nemo_aligner.parallel.launch.job import launch, world_size
from nemo_aligner.parallel.launch.signals import handling
from nemo_aligner.parallel.mesh import World
from nemo_aligner.seeds import numbered_seeds

_HELP = (
    "/clear forgets the conversation, and /system TEXT starts one with that system message. A line that ends in \\ "
    "goes on. Ctrl-C stops an answer, and Ctrl-D or /exit quits"
)


class ChatCommand:
    schema = ChatSettings

    @staticmethod
    def run(overrides: Sequence[Override]) -> None:
        speak(is_first_process())
        settings = load_settings(ChatSettings, overrides)
        if world_size(settings.trainer.devices, settings.trainer.num_nodes) > 1:
            raise InputError("chat runs on one device; for a model that needs more, use `nemo-aligner serve generate`")
        if settings.model.inference.environment:
            raise InputError("chat takes model.inference.tools, but no environment; play that with `generate`")
        launch(partial(_chat, settings), 1)


def _chat(settings: ChatSettings, world: World) -> None:
    with ExitStack() as stack:
        chat = _Chat(settings, world, stack)
        for text in _typed(chat.is_interactive):
            command, *rest = text.split(maxsplit=1)
            if (command, rest) == ("/exit", []):
                return
            try:
                if (command, rest) == ("/help", []):
                    chat.screen.note(_HELP)
                elif (command, rest) == ("/clear", []) or command == "/system":
                    chat.restart("".join(rest) if command == "/system" else chat.system)
                else:
                    chat.send(text)
            except InputError as error:
                if not chat.is_interactive:
                    raise
                chat.screen.note(f"not sent: {error}")


class _Chat:
    def __init__(self, settings: ChatSettings, world: World, stack: ExitStack) -> None:
        self.system, self.screen, self._stop = settings.chat.system, Screen(), Event()
        self.is_interactive, self._seeds = sys.stdin.isatty(), numbered_seeds(settings.model.seed, "generate")
        models = {"model": LanguageModel(settings, world)}
        if base := _base(settings):
            models["base"] = LanguageModel(settings, world, *base)
        self._sides = {role: Conversation(settings, each, self.screen, self._stop) for role, each in models.items()}
        for side in self._sides.values():
            # The first use of `player` loads the weights. Both models have been checked by now.
            stack.callback(side.player.toolbox.close)
        if self.is_interactive:
            for role, model in models.items():
                self.screen.note(f"{role}: {model.source.files.name}")
            self.screen.note(_HELP)

    def restart(self, system: str | None) -> None:
        for side in self._sides.values():
            side.check(system)
        for side in self._sides.values():
            side.history = []
        self.system = system
        self.screen.note("a new conversation")

    def send(self, text: str) -> None:
        """Have each model answer. The histories change only if all of them do."""
        prompts = [side.prompt_for(self.system, side.history, text) for side in self._sides.values()]
        seed, histories = next(self._seeds), []
        self._stop.clear()
        try:
            with handling([signal.SIGINT], self._on_ctrl_c):
                for (role, side), (prompt, kept) in zip(self._sides.items(), prompts, strict=True):
                    if len(prompts) > 1:
                        self.screen.label(role)
                    if forgotten := len(side.history) - len(kept):
                        self.screen.note(f"the context is full, so the oldest {forgotten} exchange(s) are forgotten")
                    histories.append([*kept, [*as_messages(text, "user"), *side.answer(prompt, seed)]])
        except AnswerStopped:
            self.screen.note("stopped; this exchange is left out of the conversation")
            return
        finally:
            self.screen.end_message()
        for side, history in zip(self._sides.values(), histories, strict=True):
            side.history = history

    def _on_ctrl_c(self, _: signal.Signals) -> None:
        """Stop the answer between two steps, which leaves the sampler whole. Quit if that is slow, or in a pipe."""
        if self._stop.is_set() or not self.is_interactive:
            raise KeyboardInterrupt
        self._stop.set()


def _base(settings: ChatSettings) -> Start | None:
    model, base = settings.pretrained_checkpoint.required(), settings.chat.base_model
    if base != "auto":
        return Start(base) if base else None
    if not (start := start_of(model)):
        raise InputError(f"{model} does not say what it was trained from; name that model in place of --base auto")
    return start


def _typed(is_interactive: bool) -> Iterator[str]:
    """The user's messages, one a line. In a terminal, Ctrl-C discards the one being typed."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # it gives `input` editing and a history

    def ask(prompt: str) -> str:
        if is_interactive and not sys.stdout.isatty():  # `input` would write its prompt among the answers
            print(prompt, end="", file=sys.stderr, flush=True)
        return input(prompt if is_interactive and sys.stdout.isatty() else "").removesuffix("\r")

    is_over = False
    while not is_over:
        text = ""
        try:
            text = ask("> ")
            while text.endswith("\\"):
                text = f"{text[:-1]}\n"
                text += ask(". ")
        except (EOFError, KeyboardInterrupt) as end:
            is_over = isinstance(end, EOFError)
            if not (is_interactive or is_over):
                raise
            if is_interactive:
                print(file=sys.stderr)
                continue
        if text.strip():
            yield text
