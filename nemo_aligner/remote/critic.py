"""The client of `serve critic`."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_aligner.batch.chunks import chunks
from nemo_aligner.batch.sample import Sample
from nemo_aligner.console import log
from nemo_aligner.data.encode.tokens import vocabulary_hash
from nemo_aligner.errors import InputError
from nemo_aligner.losses.base import Metrics, mean_of
from nemo_aligner.losses.ppo import ValueSample
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.group import Group
from nemo_aligner.remote.endpoint import Endpoint, Refused
from nemo_aligner.remote.settings import CriticAddress
from nemo_aligner.remote.triton import Arrays, TritonModel, token_inputs
from nemo_aligner.seeds import derive_seed

CRITIC_PLACE = "critic_checkpoint"
"""The tensor in a run's checkpoint that says where on the server its critic was saved."""


class _Place(NamedTuple):
    """Where a checkpoint's critic is on the server."""

    origin: int
    """Drawn when the run began."""
    run: int = 0
    """From `origin` and the run's folder, so that neither a new run there nor a copy elsewhere replaces it."""
    step: int = 0
    trained_by: int = 0
    """The session of the last update. It tells this step's critic from one that another attempt saved."""


class RemoteCritic:
    """The first rank talks to the server.

    Restoring gives the server this process's `session`. It refuses any other from then on, and one that has restarted
    knows none, so no request can reach weights that the run did not train.
    """

    def __init__(self, server: Endpoint, settings: CriticAddress, ranks: Group, tokenizer: Any, length: int) -> None:
        self._server, self._ranks = server, ranks
        self._infer, self._train, self._save = (
            TritonModel(server, name) for name in (settings.name.infer, settings.name.train, settings.name.save)
        )
        self.info = ranks.first_does(lambda: self._meet(tokenizer, length))
        self._rows = min(server.settings.rows_per_request, self.info["max_rows"])
        self._session, self._requests = np.array([secrets.randbits(63)]), 0
        self._place = _Place(origin=secrets.randbits(63))

    def values(self, samples: Divided[Sample]) -> Divided[Tensor]:
        def send(part: Sequence[Sample]) -> list[np.ndarray]:
            inputs = token_inputs([each.inputs for each in part]) | {"session": np.tile(self._session, (len(part), 1))}
            rows = self._infer.infer(inputs, ["values"])["values"]
            return [row[each.sources] for row, each in zip(rows, part, strict=True)]

        def ask(whole: list[Sample]) -> list[np.ndarray]:
            return [values for reply in self._server.each(send, list(chunks(whole, self._rows)))() for values in reply]

        return samples.through_first_rank(ask).map(torch.from_numpy)

    def train(self, samples: Divided[ValueSample | None], passes: int) -> Callable[[], Metrics]:
        size = self.info["global_batch_size"]
        one_pass = list(chunks(samples.moved(0).own, max(self._rows // size, 1) * size))
        parts = list(enumerate(one_pass * passes, self._requests))
        self._requests += len(parts)
        self._place = self._place._replace(trained_by=self._session.item())
        pending = self._server.each(self._update, parts, at_once=1)

        def metrics() -> Metrics:
            updates = [update for reply in self._ranks.first_does(pending) for update in reply]
            if any(update["skipped"] for update in updates):
                log.warning("the critic's loss or gradient is not finite, so an update is skipped")
            return mean_of(updates, samples.batches(size) * passes)

        return metrics

    def save(self, run_folder: Path, step: int, kept: Sequence[int]) -> None:
        self._place = self._place._replace(run=derive_seed(self._place.origin, str(run_folder.resolve())), step=step)
        self._ranks.first_does(lambda: self._checkpoint(save_step=[step], keep_steps=[*kept, step]))

    def saved_tensors(self) -> dict[str, Tensor]:
        return {CRITIC_PLACE: torch.tensor(self._place)}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        if CRITIC_PLACE in saved and not len(saved[CRITIC_PLACE]):
            raise InputError("this run's critic is in its own checkpoints; to resume it, unset remote_critic_rm.critic")
        self._place = _Place(*saved[CRITIC_PLACE].tolist()) if CRITIC_PLACE in saved else self._place
        try:
            self._ranks.first_does(lambda: self._checkpoint(restore_step=[self._place.step]))
        except Refused as error:
            raise InputError(str(error)) from None

    def check_scale(self, of_rewards: tuple[float, float]) -> None:
        """A critic that starts from a reward model is of use only on the rewards' own scale."""
        if (own := self.info["mean_and_std"]) and tuple(own) != of_rewards:
            log.warning(
                "rewards are standardised with mean %g and std %g, but %s uses %g and %g, so its values start far off. "
                "Give it the same model.reward_standardization",
                *(*of_rewards, self._server.name, *own),
            )

    def _meet(self, tokenizer: Any, length: int) -> dict[str, Any]:
        name = self._server.name
        for model in (self._save, self._infer, self._train):
            info = model.describe("start it with `nemo-aligner serve critic`, and check remote_critic_rm.critic")
        if "vocabulary" not in info:
            raise InputError(f"{name} cannot roll back to a step; start one with `nemo-aligner serve critic`")
        if info["vocabulary"] != vocabulary_hash(tokenizer):
            raise InputError(
                f"{name} has another tokenizer than the policy, whose ids it must read. Start it with the policy as "
                "--model, or with a reward model trained from the policy"
            )
        if info["max_length"] < length:
            raise InputError(
                f"{name} takes {info['max_length']} tokens, but the run has up to {length}; give both the same "
                "model.encoder_seq_length"
            )
        log.info("%s trains at lr %g, in batches of %d", name, info["lr"], info["global_batch_size"])
        return info

    def _update(self, part: tuple[int, Sequence[ValueSample | None]]) -> list[Metrics]:
        number, samples = part
        tokens = token_inputs([(0, 0) if each is None else each.tokens for each in samples])["tokens"]
        returns, old, mask = np.zeros((3, len(tokens), tokens.shape[1] - 1), np.float32)
        for row, each in enumerate(samples):
            if each is not None:
                at = row, each.sources
                returns[at], old[at], mask[at] = each.returns.numpy(), each.old_values.numpy(), 1
        inputs: Arrays = {"tokens": tokens, "returns": returns, "prev_values": old, "mask": mask}
        inputs |= {"session": self._session, "update_id": np.array([number])}
        return json.loads(self._train.infer(inputs, ["metrics"])["metrics"][0])

    def _checkpoint(self, **steps: Sequence[int]) -> None:
        named = {**steps, "run": [self._place.run], "stamp": [self._place.trained_by]}
        inputs = {name: np.array(each, np.int64) for name, each in named.items()}
        self._save.infer(inputs | {"session": self._session}, ["status"])
