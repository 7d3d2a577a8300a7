"""Responses to encoded prompts, from an engine's current weights."""

from collections.abc import Iterable, Sequence

from nemo_aligner.batch.sample import ints
from nemo_aligner.data.encoder import Context, Encoder
from nemo_aligner.engine.base import Engine
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rollout.base import Completion, Request
from nemo_aligner.rollout.decoding import StopRule
from nemo_aligner.rollout.local import LocalSampler
from nemo_aligner.rollout.settings import GenerationSettings


class Responder:
    """Create it after the rows are encoded: their chat formats add to the encoder's stop tokens."""

    def __init__(
        self,
        engine: Engine,
        world: World,
        layout: LayoutSettings,
        settings: GenerationSettings,
        encoder: Encoder,
        sequence_length: int,
        reshard: bool = False,
    ) -> None:
        self.settings, self.encoder, self.sequence_length = settings, encoder, sequence_length
        stop = StopRule(encoder.tokenizer, encoder.stop_ids, settings.length_params.min_length)
        self.sampler = LocalSampler(engine, world, layout, settings, stop, reshard)

    def respond(self, contexts: Sequence[Context], seeds: Iterable[int]) -> list[tuple[Completion, str]]:
        """Collective. Each completion with its text. A long prompt gets as many new tokens as still fit."""
        limit, ends = self.settings.max_new_tokens(self.sequence_length), self.settings.sampling_params.end_strings
        contexts = [context.also_ending_on(ends) for context in contexts]
        requests = [
            Request(ints(context.ids), seed, min(limit, self.sequence_length - len(context.ids)), context.end_strings)
            for context, seed in zip(contexts, seeds, strict=False)
        ]
        self.sampler.sync()
        completions = zip(self.sampler.generate(requests), contexts, strict=True)
        return [(each, self.encoder.response(context, each.tokens.tolist())) for each, context in completions]
