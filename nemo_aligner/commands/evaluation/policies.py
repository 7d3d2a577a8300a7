"""Runs a language model and its base on the same token ids."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from nemo_aligner.batch.chunks import chunks
from nemo_aligner.batch.outputs import Needs
from nemo_aligner.batch.sample import Sample
from nemo_aligner.commands.evaluation.finished_run import Start
from nemo_aligner.commands.evaluation.rows import Answered, HeldOut, report
from nemo_aligner.commands.evaluation.settings import EvalSettings
from nemo_aligner.commands.language_model import LanguageModel
from nemo_aligner.data.encode.answers import Answers
from nemo_aligner.data.encode.encoder import Encoder
from nemo_aligner.data.encode.lengths import LengthRule
from nemo_aligner.data.encode.tokens import vocabulary_hash
from nemo_aligner.data.records import Record
from nemo_aligner.engine.base import Engine
from nemo_aligner.errors import InputError
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rewards.base import Score
from nemo_aligner.rollout.episodes.player import Episode, Player, Prompt
from nemo_aligner.rollout.episodes.toolbox import GivenTools, Toolbox
from nemo_aligner.rollout.responder import Responder
from nemo_aligner.rollout.trajectory import Trajectory
from nemo_aligner.seeds import derive_seed
from nemo_aligner.training.progress import progress
from nemo_aligner.training.settings import default_chat_tokens

T = TypeVar("T")
Scorer = Callable[[Divided[Episode]], list[Score]]


@dataclass
class Measured:
    """One model's log-probs and sampled responses."""

    logprobs: dict[Sample, float] = field(default_factory=dict)
    """The summed log-prob of each of the rows' answers."""
    responses: list[Trajectory] = field(default_factory=list)
    rewards: list[Score] = field(default_factory=list)
    sampled_logprobs: dict[int, float] = field(default_factory=dict)
    """The log-probs of the evaluated model's responses under this model, by index, at the sampling temperature."""


class Policies:
    """The model and any base, with the encoded rows. The model's tokenizer and chat template serve both."""

    def __init__(
        self, settings: EvalSettings, world: World, base: Start | None, rows: HeldOut, tools: GivenTools
    ) -> None:
        self.settings, self.world, self.notes = settings, world, list[str]()
        self.models = [LanguageModel(settings, world), *([LanguageModel(settings, world, *base)] if base else [])]
        own, other = self.models[0].encoder, self.models[-1].encoder
        self.encoder = Encoder(
            own.tokenizer, own.settings, [*own.stop_ids, *other.stop_ids], default_chat_tokens(settings)
        )
        if vocabulary_hash(self.encoder.tokenizer) != vocabulary_hash(other.tokenizer):
            raise InputError(
                f"{self.models[-1].source.files.name} has another vocabulary than --model, so their losses and token "
                "counts do not compare. Give a --base with the same tokenizer, or evaluate each alone with --base ''"
            )
        templates_differ = self.encoder.tokenizer.chat_template != other.tokenizer.chat_template
        self.length = min(model.sequence_length for model in self.models)
        self.vocab_size = min(model.source.info.vocab_size for model in self.models)

        answers = Answers(self.encoder, LengthRule(settings.model.data, self.length, self.vocab_size))
        self.answered, answers_tally = rows.convert("answers", rows.has_answer, partial(Answered.all_of, answers))
        count = settings.eval.num_responses
        self.toolbox = Toolbox(settings.model.inference, "model.inference", tools, self.encoder, world.group)
        contexts, prompts_tally = rows.convert(
            "prompts", lambda each: count > 0 and rows.has_prompt(each), self._prompter()
        )
        report([answers_tally, prompts_tally])
        self.requests = [(index, context, number) for index, context in contexts.items() for number in range(count)]
        """One entry per response to sample: the row's index, its prompt, and the response's number."""
        if templates_differ and any(
            self.encoder.formats.of(rows.records[at]).uses_template for at in {*self.answered, *contexts}
        ):
            self.notes.append("The base has another chat template, or none. Both were prompted in the model's.")

    def _prompter(self) -> Callable[[Record], Prompt]:
        reserved = self.settings.model.inference.max_new_tokens(self.length)
        if self.settings.eval.num_responses:
            self.settings.model.inference.require_room(self.length, "model.inference")
        lengths = LengthRule(self.settings.model.data, self.length - reserved, self.vocab_size)
        return lambda record: Prompt(record, self.encoder.prompt(self.toolbox.offered(record), lengths))

    def measure(self, score: Scorer) -> list[Measured]:
        """Measure each model in turn, so that only one's weights are loaded at a time. Collective."""
        done: list[Measured] = []
        for role, model in zip(("model", "base"), self.models, strict=False):
            if done:
                gc.collect()
            done.append(self._measure(role, model.engine, done[0] if done else None, score))
            del model.engine
        return done

    def _measure(self, role: str, engine: Engine, first: Measured | None, score: Scorer) -> Measured:
        measured, model = Measured(), self.settings.model
        answers = [x for row in self.answered.values() for each in row for x in (*each.answer, *(each.rejected or ()))]
        for chunk in self._in_view(f"{role}: answers", answers):
            measured.logprobs.update(zip(chunk, engine.logprobs(chunk), strict=True))
        if not self.requests:
            return measured
        player = Player(Responder(engine, self.world, model, model.inference, self.encoder, self.length), self.toolbox)
        unscored: list[Episode] = []
        for requests in self._in_view(f"{role}: responses", self.requests):
            seeds = [derive_seed(model.seed, "eval", index, number) for index, _, number in requests]
            episodes = player.begin(player.deal([prompt for _, prompt, _ in requests]), seeds)()
            if self.toolbox.environment:  # now, since the next chunk reuses the environment's objects
                measured.rewards += score(episodes)
                measured.responses += episodes.map(lambda each: each.trajectory).gathered()
            else:
                unscored += episodes.gathered()
        if unscored:  # all at once, for a reward function that compares them
            measured.rewards = score(Divided.of(unscored, self.world.group))
            measured.responses = [each.trajectory for each in unscored]
        # A model with a padded embedding can sample an id that the other has no row for.
        shared = [
            (place, done.sample)
            for place, done in enumerate((first or measured).responses)
            if len(self.models) > 1 and done.generated.max() < self.vocab_size
        ]
        for part in self._in_view(f"{role}: KL", shared):
            outputs = engine.forward([each for _, each in part], Needs(model.inference.sampling_params.temperature))
            sums = outputs.sample_sums(outputs.values).tolist()
            measured.sampled_logprobs.update(zip((place for place, _ in part), sums, strict=True))
        return measured

    def _in_view(self, name: str, items: Sequence[T]) -> Iterator[Sequence[T]]:
        """Yield the items in chunks, and show progress."""
        done, ranks = 0, self.world.group
        with progress(name, 0, len(items), ranks.is_first and bool(items)) as advance:
            for chunk in chunks(items, 256 * ranks.size):
                yield chunk
                advance(done := done + len(chunk), {})
