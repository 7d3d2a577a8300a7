"""Knowledge distillation on the data's answers, from a live teacher or from its stored logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_aligner.algorithms.distillation.on_policy import OnPolicyDistillation
from nemo_aligner.algorithms.distillation.teacher import OTHER_VOCABULARY, DistillSettings, TeacherAlgorithm
from nemo_aligner.batch.outputs import Likeliest, Needs, Outputs
from nemo_aligner.batch.sample import Ints, Sample, ints
from nemo_aligner.config.settings import validate
from nemo_aligner.data.encode.alignment import matches, places, teacher_vocabulary_id
from nemo_aligner.data.encode.answers import Answers
from nemo_aligner.data.encode.encoder import Encoder
from nemo_aligner.data.encode.formats import ChatFormat
from nemo_aligner.data.encode.lengths import TRUNCATED_AWAY, LengthRule
from nemo_aligner.data.layouts import Layouts
from nemo_aligner.data.records import Record, TeacherLogits
from nemo_aligner.data.row_counts import Unusable
from nemo_aligner.data.settings import ChatTokens
from nemo_aligner.errors import InputError
from nemo_aligner.losses.distillation import DistillationLoss, TaughtSample
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.mesh import World
from nemo_aligner.training.algorithm import Given
from nemo_aligner.training.offline import Batch, Items

_OTHER_VOCABULARY = f"{OTHER_VOCABULARY}, or set model.knowledge_distillation.cross_tokenizer=true"


@dataclass(frozen=True, eq=False, kw_only=True)
class Lesson(Sample):
    """A student's sample, with the source of the teacher's distribution for each of its target tokens."""

    rows: Ints
    """For each of the student's targets, the index of the teacher's matching target, or -1 if there is none."""
    for_teacher: tuple[Sample, ...] = ()
    """The samples that a live teacher runs on. `rows` indexes their targets, concatenated in order."""
    stored_ids: Ints | None = None
    stored_logits: NDArray[np.float32] | None = None
    """The stored top-k logits, flattened from `[teacher targets, top_k]`. `stored_ids` has the same shape."""

    def taught(self, ids: Tensor, logits: Tensor) -> TaughtSample:
        at = torch.from_numpy(self.rows).long()
        return self.extended(TaughtSample, teacher_ids=ids[at], teacher_logits=logits[at], taught=at >= 0)


def _stored_logits(record: Record) -> TeacherLogits:
    if not record.tokenized or (teacher := record.tokenized[0].teacher) is None:
        raise record.row.error("the row holds no teacher's logits; pass --teacher, or run `nemo-aligner topk` first")
    return teacher


class Distillation(TeacherAlgorithm):
    """Trains a student to match a teacher's top-k next-token distribution, computed live or stored in the rows."""

    @classmethod
    def variant(cls, settings: DistillSettings) -> type[TeacherAlgorithm]:
        return OnPolicyDistillation if settings.method.on_policy else cls

    def __init__(self, settings: DistillSettings, world: World, given: Given) -> None:
        super().__init__(settings, world, given)
        self.cross = settings.method.cross_tokenizer
        self.vocabulary, first = teacher_vocabulary_id(self.encoder.tokenizer), next(iter(self.records["train"]))
        role = self.declare_roles().get("teacher")
        if given.inspector and not role and not first.tokenized:
            role = self.declare_roles()["model"]  # stands in for a teacher with the same tokenizer
        if role:
            self._meet_teacher(role.source)
            teacher = self.teacher_answers
            key: dict[str, Any] = {"teacher": self.translates and (teacher.encoder.fingerprint, teacher.lengths.limit)}
            self.datasets = self.prepare_data(self._live, list[Lesson], depends_on=key)
        else:
            self.top_k = settings.top_k or _stored_logits(first).ids.shape[1]
            key = {"stored": (self.top_k, self.cross)}
            self.datasets = self.prepare_data(
                self._stored, list[Lesson], depends_on=key, chat_format=self._stored_format
            )
        if self.top_k < 2 and settings.method.kd_loss_weight:
            raise InputError("over a single token the KL is always 0; use a top_k of 2 or more")
        own = Likeliest(self.top_k, self.source.info.vocab_size)
        self.loss = DistillationLoss(settings.method, own)

    def _meet_teacher(self, source: ModelSource) -> None:
        """Compare the teacher's tokenizer and sizes with the student's, and settle how each reads a row."""
        files, data = source.files, self.settings.model.data
        encoder = Encoder(files.tokenizer(), data, files.stop_ids())
        self.translates = teacher_vocabulary_id(encoder.tokenizer) != self.vocabulary
        if self.translates and not self.cross:
            raise InputError(f"the teacher {files.name} {_OTHER_VOCABULARY}")
        if not self.translates:
            self.share_tokens_with(source, encoder.tokenizer)
        self.teacher_answers = Answers(encoder, LengthRule(data, source.info.max_positions, source.info.vocab_size))
        likeliest = self.likeliest_of(source)
        self.top_k = likeliest.count
        self.teacher_needs = Needs(
            candidates=replace(likeliest, below=source.info.vocab_size) if self.translates else likeliest
        )

    def _live(self, record: Record) -> list[Lesson]:
        if not self.translates:
            samples = self.answers.supervised(record)
            return [x.extended(Lesson, rows=ints(range(len(x.sources))), for_teacher=(x,)) for x in samples]
        ours, theirs = (answers.answered(record, record.answer) for answers in (self.answers, self.teacher_answers))
        their_places, lessons = places(self.teacher_answers.encoder.tokenizer, theirs), []
        for sample, own in zip(ours, places(self.encoder.tokenizer, ours), strict=True):
            # The two chat templates may split a dialogue differently, so pick the teacher's samples that overlap this
            # one.
            parts = [n for n, each in enumerate(their_places) if each[0][0] <= own[-1][0] and own[0][0] <= each[-1][0]]
            rows = matches(own, [place for part in parts for place in their_places[part]])
            lessons.append(sample.extended(Lesson, rows=ints(rows), for_teacher=tuple(theirs[n] for n in parts or [0])))
        return lessons

    def _stored(self, record: Record) -> list[Lesson]:
        teacher, fields = _stored_logits(record), record.row.fields
        if teacher.ids.shape[1] < self.top_k:
            raise record.row.error(
                f"it has {teacher.ids.shape[1]} logits a token, not {self.top_k}; see model.data.top_k"
            )
        ids, logits = (array[:, : self.top_k].ravel() for array in teacher)
        if not self.cross and not 0 <= ids.min() <= ids.max() < self.source.info.vocab_size:
            raise record.row.error(f"the row's teacher {_OTHER_VOCABULARY}")
        stored = {"stored_ids": ints(ids), "stored_logits": logits}
        if not (text := self._as_text(record)):
            (sample,) = self.answers.supervised(record)
            return [sample.extended(Lesson, rows=ints(range(len(sample.sources))), **stored)]
        samples, answers, lessons = self.answers.answered(text, text.answer), {n for n, _ in fields["places"]}, []
        for sample, own in zip(samples, places(self.encoder.tokenizer, samples), strict=True):
            # A stored row may hold logits for only some of its dialogue's answers; other rows hold the rest.
            if any(held := [answer in answers for answer, _ in own]):
                rows = ints(matches(own, fields["places"]))[held]
                lessons.append(replace(sample, sources=sample.sources[held]).extended(Lesson, rows=rows, **stored))
        if not lessons:
            raise Unusable(TRUNCATED_AWAY)
        return lessons

    def _as_text(self, record: Record) -> Record | None:
        """The original text record of a stored row, if the row's ids are from another vocabulary. Otherwise None."""
        fields = record.row.fields
        if fields.get("vocabulary", self.vocabulary) == self.vocabulary:
            return None
        if not (self.cross and "source" in fields and "places" in fields):
            raise record.row.error(f"the row's teacher {_OTHER_VOCABULARY}")
        layouts = Layouts(self.settings.model.data.model_copy(update={"columns": {}}))
        return layouts.read(replace(record.row, fields=fields["source"]))

    def _stored_format(self, record: Record) -> ChatFormat:
        """The chat format of a stored row. Its ids are in the teacher's format, so the student learns that one."""
        formats, fields = self.encoder.formats, record.row.fields
        if text := self._as_text(record):
            return formats.of(text)
        if markers := fields.get("chat_prompt_tokens"):
            return formats.nemo_with(validate(ChatTokens, markers))
        if "chat_template_hash" not in fields:
            return ChatFormat()
        has_template = self.encoder.tokenizer.chat_template or self.encoder.settings.apply_chat_template is False
        if not has_template or fields["chat_template_hash"] != formats.template_hash:
            raise record.row.error(
                "the row's tokens are in the teacher's chat template, but the student would be exported with another. "
                "Set model.data.chat_template to the teacher"
            )
        return ChatFormat(formats.template.stopping(False).ids)

    def batch(self, items: Items) -> Batch:
        lessons: Divided[Lesson] = self.policy.teams.deal(items).map(list).flat()
        if "teacher" not in self.models:
            return Batch(lessons.map(self._from_file), self.loss)
        parts = lessons.map(lambda each: list(each.for_teacher))
        with self.timed("teacher"):
            outputs = self.models["teacher"].forward_each(parts.flat(), self.teacher_needs)
        by_lesson = outputs.grouped(parts.map(len).gathered())
        return Batch(lessons.holding(map(self._from_teacher, lessons.own, by_lesson.own)), self.loss)

    def _from_file(self, lesson: Lesson) -> TaughtSample:
        ids, logits = (torch.from_numpy(x).view(-1, self.top_k) for x in (lesson.stored_ids, lesson.stored_logits))
        return lesson.taught(ids.long(), logits)

    def _from_teacher(self, lesson: Lesson, outputs: Sequence[Outputs[Sample]]) -> TaughtSample:
        names = ("candidate_ids", "candidate_logprobs")
        return lesson.taught(*(torch.cat([each.tensors[name] for each in outputs]) for name in names))
