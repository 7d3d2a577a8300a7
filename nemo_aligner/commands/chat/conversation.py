"""One model's side of a chat: its history, and its answers."""

from dataclasses import replace
from functools import cached_property
from threading import Event

from nemo_aligner.commands.chat.screen import Screen
from nemo_aligner.commands.chat.settings import ChatSettings
from nemo_aligner.commands.chat.watching import WatchedSampler, WatchedToolbox
from nemo_aligner.commands.language_model import LanguageModel
from nemo_aligner.console import log
from nemo_aligner.data.encode.lengths import check_vocabulary
from nemo_aligner.data.layouts import Layouts
from nemo_aligner.data.records import Messages, Row, as_messages
from nemo_aligner.errors import InputError
from nemo_aligner.rollout.builtin.sampler import LocalSampler
from nemo_aligner.rollout.decoding import Decoding, StopRule
from nemo_aligner.rollout.episodes.player import Player, Prompt
from nemo_aligner.rollout.episodes.toolbox import GivenTools
from nemo_aligner.rollout.responder import Responder
from nemo_aligner.rollout.trajectory import Trajectory


class Conversation:
    """Each message is answered as `generate` answers a row that holds the history and that message."""

    def __init__(self, settings: ChatSettings, model: LanguageModel, screen: Screen, stop: Event) -> None:
        """No weights load until `player` is used."""
        self._settings, self._model, self._screen, self._stop = settings, model, screen, stop
        self._keys, self._layouts = settings.model.inference, Layouts(settings.model.data)
        self._keys.require_room(model.sequence_length, "model.inference")
        self.toolbox = WatchedToolbox(
            screen, stop, self._keys, "model.inference", GivenTools(), model.encoder, model.world.group
        )
        self.history: list[Messages] = []
        """The exchanges so far. Each is a user's message and all that followed it."""
        self.check(settings.chat.system)
        if not model.encoder.tokenizer.chat_template and settings.model.data.apply_chat_template is not False:
            log.warning(
                "%s has no chat template, so it gets NeMo's, which it may not know. Name another in "
                "model.data.chat_template, or set model.data.apply_chat_template=false for plain text",
                model.source.files.name,
            )

    @cached_property
    def player(self) -> Player:
        model, layout = self._model, self._settings.model
        local = LocalSampler(model.engine, model.world, layout, 1, StopRule(model.encoder.tokenizer))
        sampler = WatchedSampler(local, self._show, self._stop)
        return Player(
            Responder(model.engine, model.world, layout, self._keys, model.encoder, model.sequence_length, sampler),
            self.toolbox,
        )

    def check(self, system: str | None) -> None:
        """Raise `InputError` if no message could be answered with this system message and these tools."""
        self.prompt_for(system, [], "Hi")

    def prompt_for(self, system: str | None, history: list[Messages], text: str) -> tuple[Prompt, list[Messages]]:
        """The prompt for a message, and the history in it. The oldest exchanges are left out to make room."""
        limit = self._model.sequence_length
        most = limit - min(self._keys.max_new_tokens(limit), limit // 2)
        opening, asked = as_messages(system or None, "system"), as_messages(text, "user")
        while True:
            try:
                prompt = self._encode([*opening, *(each for exchange in history for each in exchange), *asked])
            except InputError:  # a model can write what its template cannot, such as a call that is not valid
                if history == (history := list(map(_plain, history))):
                    raise
                continue
            if len(prompt.context.ids) <= most or not history:
                break
            history = history[1:]
        if (length := len(prompt.context.ids)) >= limit:
            raise InputError(
                f"the prompt has {length} tokens, which leaves no room in {limit}; shorten it, or raise "
                "model.encoder_seq_length"
            )
        return prompt, history

    def answer(self, prompt: Prompt, seed: int) -> Messages:
        """Generate and show the answer, with any calls of tools. Raises `AnswerStopped`."""
        self._prompt, player = prompt, self.player
        (episode,) = player.begin(player.deal([prompt]), [seed])().own
        played = episode.trajectory
        if not played.finished or (played.counts and played.counts.cut_short):
            self._screen.note(f"cut off by {self._limit_reached(prompt, played)}")
        *earlier, last = played.messages or [self._last_message]
        return [*earlier, {key: value for key, value in last.items() if key != "tool_calls"}]  # these were not run

    def _limit_reached(self, prompt: Prompt, played: Trajectory) -> str:
        length = self._model.sequence_length
        if played.finished and played.counts and played.counts.turns == self._keys.max_turns:
            return f"model.inference.max_turns={self._keys.max_turns}"
        if len(prompt.context.ids) + (most := self._keys.max_new_tokens(length)) < length:
            return f"model.inference.length_params.max_length={most}"
        return f"the context's limit of {length} tokens"

    def _encode(self, messages: Messages) -> Prompt:
        record = self._layouts.read(Row({"prompt": messages}, f"the chat with {self._model.source.files.name}"))
        record = self.toolbox.offered(record)
        context = self._model.encoder.prompt(record)
        check_vocabulary(record, context.ids, self._model.source.info.vocab_size)
        return Prompt(record, context)

    def _show(self, turn: Decoding) -> None:
        reader, record = self.toolbox.reader, self._prompt.record
        context = replace(self.player.responder.with_end_strings(self._prompt.context), ids=turn.prompt)
        if not turn.done:
            self._screen.message(reader.so_far(record, context, turn.tokens), is_whole=False)
            return
        self._last_message, problem = reader.read(record, context, turn.tokens)
        self._screen.message(self._last_message, is_whole=True)
        if problem:
            self._screen.result(f"error: {problem}")


def _plain(exchange: Messages) -> Messages:
    """The user's message and the text of the last reply, without reasoning, tool calls or their results."""
    return [exchange[0], *as_messages(exchange[-1]["content"], "assistant")]
