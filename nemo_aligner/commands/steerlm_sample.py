"""`steerlm sample`: samples responses from a conditioned model, with the three log-probs that SteerLM 2.0 needs."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat

from nemo_aligner.batch.chunks import chunks
from nemo_aligner.batch.sample import Sample
from nemo_aligner.commands.generate import GenerateSettings
from nemo_aligner.commands.language_model import LanguageModel
from nemo_aligner.commands.steerlm import AnnotateSettings, AttributeModel
from nemo_aligner.commands.tool import Tool
from nemo_aligner.config.settings import Settings
from nemo_aligner.console import log
from nemo_aligner.data.encode.lengths import LengthRule
from nemo_aligner.data.layouts import Layouts
from nemo_aligner.data.layouts.attributes import (
    RESPONSE_SCORES,
    VALUES,
    as_chat,
    label_values,
    turn_fields,
    with_answer,
)
from nemo_aligner.data.records import Record, Row, as_messages
from nemo_aligner.data.row_counts import Unusable, usable
from nemo_aligner.errors import InputError
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rollout.responder import Responder
from nemo_aligner.runs.outputs import Line
from nemo_aligner.seeds import numbered_seeds


class CandidateSettings(Settings):
    num_responses: Annotated[int, Field(ge=2)] = 8
    """Number of responses to sample for each prompt."""
    base_model: str | None = None
    """`--base`: the model whose unconditioned log-prob is log P(y|x). Unset: `--model`'s own log-prob, under the label.
    """
    keep_unfinished: bool = False
    """Keep responses that were cut off, scored as if they ended there. Training may then reward stopping mid-sentence.
    """
    attribute_std: PositiveFloat = 1.0
    """Standard deviation of a rating around the attribute model's prediction: about the square root of that model's
    validation loss.
    """


class AttributeModelName(Settings):
    source: str | None = None
    """`--reward`: the attribute model, or the address of its server."""


class SampleSettings(GenerateSettings, AnnotateSettings):
    steerlm2: CandidateSettings = CandidateSettings()
    reward: AttributeModelName = AttributeModelName()


def label_logprob(label: Mapping[str, int], predicted: Mapping[str, float], std: float) -> float:
    """log P(a|x,y). Attributes are independent, and each one's five values follow a Gaussian around its prediction."""
    scale = torch.tensor(VALUES, dtype=torch.float64)
    return sum(
        (-((scale - predicted[name]) / std).square() / 2).log_softmax(0)[value].item() for name, value in label.items()
    )


class _Sampling:
    def __init__(self, settings: SampleSettings, world: World) -> None:
        if not settings.reward.source:
            raise InputError("no attribute model was given; pass --reward with one")
        self.settings, self.world, self.generation = settings, world, settings.model.inference
        params = self.generation.sampling_params
        if params.use_greedy:
            raise InputError("with use_greedy a prompt's responses are all the same; turn it off")
        if params.temperature != 1 or params.sampling.is_filtered:
            log.warning("with these sampling_params, log Q is not the probability that an answer was sampled with")
        self.policy, base = LanguageModel(settings, world), settings.steerlm2.base_model
        self.base = LanguageModel(settings, world, base) if base else None
        self.rater = AttributeModel(settings.reward.source, "--reward", settings, world)
        length = min(each.sequence_length for each in (self.policy, self.base) if each)
        reserved = min(self.generation.max_new_tokens(length), length - 1)
        data = settings.model.data  # drop overlong prompts: a truncated one would differ from the row's
        data = data.model_copy(update={"overlong": "drop"}) if data.overlong == "truncate" else data
        self.prompt_rule = LengthRule(data, length - reserved, self.policy.source.info.vocab_size)

    def prompt(self, record: Record) -> Record:
        chat = as_chat(record)
        last = chat.turns[-1]
        label = self.generation.attributes or (last.label if last.speaker != chat.mask else None)
        if not label:
            raise record.row.error("the row has no label to answer under; pass --attributes, such as helpfulness:4")
        if unknown := label_values(record.row, label).keys() - set(self.rater.names):
            raise record.row.error(
                f"the attribute model was not trained to rate {min(unknown)}; leave it out of the label"
            )
        prompt = with_answer(record, "", label)
        if len(as_chat(prompt).turns) % 2:
            raise Unusable("whose speakers do not alternate")
        self.policy.encoder.prompt(prompt, self.prompt_rule)
        return prompt

    def lines(self, prompts: list[Record]) -> Iterator[Line]:
        policy, settings, number = self.policy, self.settings, self.settings.steerlm2.num_responses
        self.rater.start()
        responder = Responder(
            policy.engine, self.world, settings.model, self.generation, policy.encoder, policy.sequence_length
        )
        seeds = numbered_seeds(settings.model.seed, "steerlm2")
        lost = 0
        for chunk in chunks(prompts, max(256 // number, 1)):
            contexts = map(policy.encoder.prompt, chunk)
            generated = responder.respond([context for context in contexts for _ in range(number)], seeds)
            for prompt, group in zip(chunk, chunks(generated, number), strict=True):
                *before, answer = (chat := as_chat(prompt)).turns
                scored = self._score(
                    prompt, [each.text for each in group if each.finished or settings.steerlm2.keep_unfinished]
                )
                responses = [{"from": answer.speaker, "value": text, **scores} for text, scores in scored]
                lost += number - len(responses)
                if responses:
                    turns = list(map(turn_fields, before))
                    yield {"system": chat.system, "prompt_turns": turns, "label": answer.label, "responses": responses}
        problem = (
            f"{lost} of {number * len(prompts)} responses were cut off; raise model.inference.length_params.max_length"
        )
        if lost == number * len(prompts):
            raise InputError(problem)
        if lost:
            log.warning("dropped: %s", problem)

    def _score(self, prompt: Record, texts: list[str]) -> list[tuple[str, dict[str, float]]]:
        """Score the texts as training will encode them, not as they were sampled. One that is too long is dropped."""
        label, kept = str(as_chat(prompt).turns[-1].label), []
        for text in texts:
            answered = with_answer(prompt, text, label)
            with suppress(Unusable):
                plain = self.base and _unconditioned(answered, self.base)
                kept.append((text, as_chat(answered), plain, self.policy.answers.rated(answered, None)[0]))
        if not kept:
            return []
        kept_texts, chats, unconditioned, conditioned = zip(*kept, strict=True)
        ratings = self.rater.rate([(prompt.row, chat, len(chat.turns) - 1) for chat in chats])
        values, std = label_values(prompt.row, label), self.settings.steerlm2.attribute_std
        proposals = self.policy.engine.logprobs(conditioned)
        # The policy has never seen a turn without a label, so its log-prob of one would be noise.
        priors = self.base.engine.logprobs(unconditioned) if self.base else proposals
        columns = [label_logprob(values, rating, std) for rating in ratings], priors, proposals
        return [
            (text, dict(zip(RESPONSE_SCORES, scores, strict=True)))
            for text, *scores in zip(kept_texts, *columns, strict=True)
        ]


def _unconditioned(record: Record, base: LanguageModel) -> Sample:
    """The dialogue as the base model sees it: without labels, and in that model's chat template if it has one."""
    chat = as_chat(record)
    if not base.encoder.tokenizer.chat_template:
        return base.answers.rated(replace(record, prompt=replace(chat, type=None)), None)[0]
    *before, answer = [
        {"role": "user" if turn.speaker == chat.mask else "assistant", "content": turn.text} for turn in chat.turns
    ]
    plain = Record(record.row, "messages", as_messages(chat.system or None, "system") + before, [answer])
    return base.answers.rated(plain, plain.answer)[0]


def _lines(settings: SampleSettings, rows: list[Row], world: World) -> Iterator[Line]:
    sampling, layouts = _Sampling(settings, world), Layouts(settings.model.data)
    prompts = usable("input", str(settings.input_path), list(map(layouts.read, rows)), sampling.prompt)
    return sampling.lines([prompt for _, prompt in prompts])


SAMPLE = Tool(SampleSettings, _lines)
