"""Sampling a fixed number of steps ahead of training, and keeping those rollouts in checkpoints."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from nemo_aligner.rollout.episodes.player import Player, Prompt
from nemo_aligner.training.algorithm import Step
from nemo_aligner.training.online.attempts import Attempt, Rollout
from nemo_aligner.training.online.settings import RolloutSettings

# A saved rollout is used only while these keys keep their values.
_SAMPLED_UNDER = {
    *("sampling_params", "length_params", "num_rollouts_per_prompt", "mask_unfinished"),
    *("max_staleness", "max_turns"),
}


class RolloutQueue:
    """Holds the rollouts of the next `max_staleness` steps.

    Step n begins the rollout of step n + `max_staleness`, with the weights that it starts from, and trains on one that
    was begun earlier. So which weights sample a rollout never depends on timing. Every method is collective.
    """

    def __init__(
        self, keys: RolloutSettings, player: Player, begin: Callable[[Sequence[Prompt], int], Callable[[], Rollout]]
    ) -> None:
        """`begin(prompts, step)` starts a step's rollout, and returns a function that waits for it."""
        self._keys, self._player, self._begin = keys, player, begin
        self._names: dict[int, str] = {}
        self._ready: dict[int, Rollout] = {}
        self._running: tuple[int, Callable[[], Rollout]] | None = None
        self._saved: Mapping[str, Tensor] = {}

    def take(self, step: Step[Prompt]) -> Rollout:
        """This step's rollout. That of a later step may be left running."""
        if not self._keys.max_staleness:
            return self._begin(step.items, step.number)()
        # A step's rollout is kept until the next step begins, so that it can be saved if its step fails.
        self.forget_through(step.number - 1)
        for number, prompts in enumerate([step.items, *islice(step.upcoming(), self._keys.max_staleness)], step.number):
            if number not in self._ready:
                self.settle()
                self._names[number] = name = self._name(number, prompts)
                if f"{name}.0" in self._saved:
                    self._ready[number] = self._restored(name, prompts)
                else:
                    self._running = number, self._begin(prompts, number)
        self._saved = {}
        return self._ready[step.number]

    def settle(self) -> None:
        """Wait for the rollout that is running, if one is. The sampler is then free to take other weights."""
        if self._running:
            (number, wait), self._running = self._running, None
            self._ready[number] = wait()

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self._saved = {name: tensor for name, tensor in saved.items() if name.startswith("rollout.")}

    def tensors(self) -> dict[str, Tensor]:
        """The rollouts that it holds, as a tensor of JSON for each group, on the first rank."""
        self.settle()
        tensors = dict(self._saved)
        for number, groups in self._ready.items():
            texts = groups.map(lambda group: json.dumps([each.to_json() for each in group]).encode()).moved(0).own
            for index, text in enumerate(texts):
                tensors[f"{self._names[number]}.{index}"] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        return tensors

    def forget_through(self, step: int) -> None:
        """Drop the rollouts of the steps that are done."""
        self.settle()
        self._ready = {number: groups for number, groups in self._ready.items() if number > step}
        self._names = {number: name for number, name in self._names.items() if number > step}

    def _name(self, step: int, prompts: Sequence[Prompt]) -> str:
        """A name that changes with the step's prompts and sampling keys, so that a resumed run then samples anew."""
        own = self._player.deal(prompts).map(lambda each: hashlib.sha256(repr(each.context.ids).encode()).hexdigest())
        identity = f"{self._keys.model_dump_json(include=_SAMPLED_UNDER)} {own.gathered()}"
        return f"rollout.{step}.{hashlib.sha256(identity.encode()).hexdigest()[:16]}"

    def _restored(self, name: str, prompts: Sequence[Prompt]) -> Rollout:
        dealt = self._player.deal(prompts)

        def group(prompt: Prompt, index: int) -> list[Attempt]:
            saved: list[Any] = json.loads(self._saved[f"{name}.{index}"].numpy().tobytes())
            return [Attempt.from_json(each, self._player.offered(prompt)) for each in saved]

        return dealt.holding(map(group, dealt.own, dealt.places))
