"""On-policy distillation: the student answers prompts, and is trained to match the teacher on its own responses."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from nemo_aligner.algorithms.distillation.teacher import OTHER_VOCABULARY, DistillSettings, TeacherAlgorithm
from nemo_aligner.batch.chunks import chunks
from nemo_aligner.batch.outputs import Needs, Outputs
from nemo_aligner.batch.sample import Sample, continued, ints
from nemo_aligner.data.encode.encoder import Context
from nemo_aligner.data.encode.tokens import decode, vocabulary_hash
from nemo_aligner.data.records import Record
from nemo_aligner.errors import InputError
from nemo_aligner.losses.base import Totals
from nemo_aligner.losses.distillation import JensenShannonLoss, TaughtResponse
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.mesh import World
from nemo_aligner.runs.logs import Example
from nemo_aligner.training.algorithm import Given, Report, Step
from nemo_aligner.training.offline import Batch, Items
from nemo_aligner.training.roles import Generation, Role, StepOutline

_SECTION = "model.knowledge_distillation"
# Validation holds the responses to this many prompts at a time, or to those of a step if that has more.
_VALIDATED_AT_ONCE = 128


class OnPolicyDistillation(TeacherAlgorithm):
    """Each step samples one response to each prompt, runs the teacher on them, and makes one update."""

    def __init__(self, settings: DistillSettings, world: World, given: Given) -> None:
        super().__init__(settings, world, given)
        keys, roles = settings.method, self.declare_roles()
        teacher = roles.get("teacher", roles["model"]).source  # `inspect` needs no teacher
        if "teacher" in roles:
            tokenizer = teacher.files.tokenizer()
            if vocabulary_hash(tokenizer) != vocabulary_hash(self.encoder.tokenizer):
                raise InputError(f"the teacher {teacher.files.name} {OTHER_VOCABULARY}")
            self.share_tokens_with(teacher, tokenizer)
        self.loss = JensenShannonLoss(keys.beta, keys.sampling_params.temperature, keys.kd_loss_weight)
        self.teacher_needs = Needs(keys.sampling_params.temperature, candidates=self.likeliest_of(teacher))
        keys.require_room(self.sequence_length, _SECTION, " if both models take more")
        self._lengths = self.length_rule(reserved=keys.max_new_tokens(self.sequence_length))
        self.datasets = self.prepare_data(
            self._prompt,
            list[Context],
            depends_on={"prompt limit": self._lengths.limit},
            chat_format=partial(self.encoder.formats.of, as_prompt=True),
        )

    @classmethod
    def roles(cls, settings: DistillSettings, given: Given, policy: ModelSource, tokenizer: Any) -> list[Role]:
        if not (settings.teacher.restore_from_path or given.inspector):
            raise InputError(f"{_SECTION}.on_policy=true needs a live teacher for the new responses; pass --teacher")
        return super().roles(settings, given, policy, tokenizer)

    @classmethod
    def step_outline(cls, settings: DistillSettings, given: Given) -> StepOutline:
        return StepOutline(
            settings.model.global_batch_size,
            trains_on_rows=False,
            sampling=Generation(settings.method, _SECTION),
            offloaded=["model"] if settings.method.offload_adam_states else [],
        )

    def _prompt(self, record: Record) -> list[Context]:
        record.require_text()
        return [self.encoder.prompt(record, self._lengths)]

    def samples_of(self, item: Any) -> Sequence[Sample]:
        return [Sample(tokens=ints(context.ids), sources=ints([])) for context in item]

    def start(self, batch_sizes: Sequence[int]) -> None:
        super().start(batch_sizes)
        self.responder = self.responder_for(self.policy, self.settings.method)

    def step(self, step: Step[Sequence[Any]]) -> Report:
        responses, examples = self._respond(step.items, self.seeds("distill", step.number))
        return replace(self.update(Batch(self._taught(responses), self.loss)), examples=examples)

    def validate(self, items: Items) -> Report:
        """The loss on new responses. Their seeds are the same every time, so only the student changes it."""
        whole, examples, seeds = Totals(), list[Example](), self.seeds("validation")
        for rows in chunks(items, max(_VALIDATED_AT_ONCE, self.batch_size)):
            responses, more = self._respond(rows, list(islice(seeds, len(rows))))
            part = self.policy.measure(self._taught(responses), self.loss)
            whole.add(part.sums, part.counts)
            examples += more[: self.settings.method.num_logged_samples - len(examples)]
        return Report(whole.metrics(self.loss), examples=examples)

    def _respond(self, items: Items, seeds: Iterable[int]) -> tuple[Divided[Sample], list[Example]]:
        """The student's response to each row, and the first few as text for the logs."""
        keys, contexts = self.settings.method, self.policy.teams.deal(items).map(lambda item: item[0])
        with self.timed("generate"), self.policy.offloaded(keys.offload_adam_states):
            responses = self.responder.begin(contexts, seeds)()
        shown = responses.select(np.arange(min(keys.num_logged_samples, len(responses))))
        examples = shown.map(
            lambda each: Example(decode(self.encoder.tokenizer, each.sample.prompt.tolist()), each.text)
        )
        return responses.map(lambda each: each.sample), examples.gathered()

    def _taught(self, responses: Divided[Sample]) -> Divided[TaughtResponse]:
        teacher = self.models["teacher"]
        readable = responses.map(partial(_readable, vocab_size=teacher.source.info.vocab_size))
        with self.timed("teacher"):
            return teacher.forward_each(readable, self.teacher_needs).map(_with_teachers_outputs)


def _readable(response: Sample, vocab_size: int) -> Sample:
    """End a response at its first id that the teacher lacks, which a student with a padded embedding may sample."""
    unknown = np.flatnonzero(response.answer >= vocab_size)
    return continued(response.prompt, response.answer[: unknown[0] + 1]) if len(unknown) else response


def _with_teachers_outputs(outputs: Outputs[Sample]) -> TaughtResponse:
    (response,) = outputs.samples
    return response.extended(
        TaughtResponse, teacher_ids=outputs.candidate_ids, teacher_logprobs=outputs.candidate_logprobs
    )
