"""`serve critic`: PPO's critic as a server, which trains, saves and rolls back at the actor's request."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from torch import Tensor

from nemo_aligner.algorithms.online.critic import LocalCritic
from nemo_aligner.batch.sample import Ints, Sample, ints
from nemo_aligner.console import log
from nemo_aligner.data.encode.encoder import Encoder
from nemo_aligner.data.encode.lengths import check_vocabulary
from nemo_aligner.data.settings import TextSettings
from nemo_aligner.engine.base import Training
from nemo_aligner.engine.checks import check_training
from nemo_aligner.engine.create import compute_dtype, create_engine
from nemo_aligner.engine.learning_rate import CRITIC, with_learning_rate
from nemo_aligner.engine.schedule import Schedule
from nemo_aligner.errors import AlignerError, InputError
from nemo_aligner.losses.base import Metrics
from nemo_aligner.losses.ppo import ValueSample, ValueScale
from nemo_aligner.models.fingerprint import fingerprint, has_fingerprint
from nemo_aligner.models.info import CARD_KEY
from nemo_aligner.models.lora.adapters import adapt, describe_adapters
from nemo_aligner.models.opening import open_files
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.mesh import World
from nemo_aligner.redaction import without_secrets
from nemo_aligner.rewards.base import ClassifierSettings, Response, Standardization
from nemo_aligner.rewards.model import ModelReward
from nemo_aligner.rewards.resolve import open_model
from nemo_aligner.runs.checkpoints import Checkpoints, find_damage, remove_checkpoint, remove_unfinished_checkpoints
from nemo_aligner.runs.folder import claim_folder
from nemo_aligner.runs.state import RunState, read_state
from nemo_aligner.serve.critic.settings import CriticServerSettings
from nemo_aligner.serve.reward import ServedReward
from nemo_aligner.serve.server import Service

_REMEMBERED_UPDATES = 4096


class CriticService(Service):
    """The critic. `session` identifies the actor that last restored it, and `run` names that actor's checkpoint folder.

    Each checkpoint records the `stamp` that it was saved with. An actor that expects another stamp cannot restore it.
    """

    schema, role, needs = CriticServerSettings, "critic", "pytriton"

    def __init__(self, settings: CriticServerSettings, world: World) -> None:
        super().__init__(settings, world)
        self.settings, keys, name = settings, settings.model, settings.pretrained_checkpoint.required()
        self.reward: ServedReward | None = None
        if CARD_KEY in (files := open_files(name)).raw_config:
            model = open_model(name, ClassifierSettings(), Standardization(), keys.regression.attribute_weights)
            assert isinstance(model, ModelReward)
            source, self._encoder = model.source, model.encoder
            self._scale = ValueScale(model.attribute_weights, *keys.reward_standardization.mean_and_std())
            if settings.trainer.ppo.combine_rm_and_critic_server:
                self.reward = ServedReward(model, self._scale, keys.encoder_seq_length)
        else:
            source, self._scale = ModelSource.language_model(files).with_new_head(1, keys.seed), ValueScale()
            self._encoder = Encoder(files.tokenizer(), TextSettings(), files.stop_ids())
            log.info("%s is a language model, so the critic gets a new head and no reward is served", name)
        self._source = adapt(source, keys.peft, keys.seed)
        self.settings = settings.model_copy(update={"model": with_learning_rate(keys, CRITIC, source.info)})
        check_training(keys, self._source, world.group.size)
        self._dtype = compute_dtype(settings.trainer.precision, world.device)
        self._session: int | None = None
        self._done: dict[int, list[Metrics]] = {}

    def start(self, stack: ExitStack) -> None:
        ranks, source = self.world.group, self._source
        claimed = stack.enter_context(claim_folder(self.settings.exp_manager, "critic", ranks))
        self._folder = claimed.path
        log.info("the critic's checkpoints go to %s; to resume, restart it with --out %s", self._folder, self._folder)
        self._identity = {"critic": fingerprint(source.files, ranks) + describe_adapters(source)}
        if ranks.is_first:
            claimed.begin(source.files.location, None, None)
            for folder in self._folder.glob("actor_*"):
                remove_unfinished_checkpoints(folder)
        self._create()
        if self.reward:
            self.reward.model.start(self.world, self.settings.model, self._dtype)
        if steps := self.world.group.from_first(self._checkpoints(None).steps()):  # saved by a client with no `run`
            self.restore(None, None, None, steps[-1])

    def check_session(self, session: int | None) -> None:
        if session is not None and session != self._session:
            cause = "has restarted" if self._session is None else "has been taken over by another run"
            raise AlignerError(
                f"the critic {cause}, so its weights are not this run's. Repeat the actor's command, and both go back "
                "to its last checkpoint"
            )

    def rate(self, rows: list[Ints]) -> np.ndarray:
        assert self.reward
        return self.reward.rate(rows)

    def values(self, rows: list[Ints]) -> list[np.ndarray]:
        samples = [Sample(tokens=row, sources=ints(np.arange(len(row)))) for row in rows]
        return self._critic.values(Divided.of(samples, self.world.group)).map(Tensor.numpy).gathered()

    def train(self, session: int | None, update_id: int | None, samples: Sequence[ValueSample | None]) -> list[Metrics]:
        """Train on `samples`. A repeated `update_id` returns the earlier reply without training again."""
        self.check_session(session)
        divided = Divided.of(samples, self.world.group)
        updates = self._done[update_id] if update_id in self._done else self._critic.updates(divided)
        if update_id is not None:
            self._done[update_id] = updates
            if len(self._done) > _REMEMBERED_UPDATES:
                del self._done[next(iter(self._done))]
        if (skipped := self._critic.engine.counters.skipped_in_a_row) >= self.settings.trainer.ppo.max_skipped_updates:
            raise AlignerError(
                f"the critic's loss or gradient was not finite in {skipped} updates in a row. Those updates were "
                "skipped. Lower its learning rate, or check the rewards"
            )
        return updates

    def save(
        self, session: int | None, run: int | None, stamp: int | None, step: int | None, keep: Sequence[int] | None
    ) -> None:
        """Save a checkpoint. By default, `step` is the number of updates, and the newest two checkpoints are kept."""
        self.check_session(session)
        checkpoints, engine = self._checkpoints(run), self._critic.engine
        step = engine.counters.updates if step is None else step
        state = RunState(
            "critic",
            str(stamp),
            without_secrets(self.settings.model_dump(mode="json")),
            step,
            model_fingerprints=self._identity,
        )
        checkpoints.save(state, {"critic": engine}, {})
        if self.world.group.is_first:
            steps = checkpoints.steps()
            for old in set(steps) - {step, *(steps[-2:] if keep is None else keep)}:
                remove_checkpoint(checkpoints.path(old))

    def restore(self, session: int | None, run: int | None, stamp: int | None, step: int) -> None:
        """Roll back to the checkpoint of `step`, or to the initial weights if `step` is 0."""
        checkpoints = self._checkpoints(run)
        state = self._saved_state(checkpoints.path(step), stamp) if step else None
        self._session, self._done = None, {}
        if state:
            checkpoints.load(checkpoints.path(step), state, {"critic": self._critic.engine})
            log.info("went back to %s", checkpoints.path(step))
        elif self._critic.engine.counters.updates:
            del self._critic  # free its memory first
            self._create()
            log.info("went back to the start weights")
        self._session = session

    def _saved_state(self, path: Path, stamp: int | None) -> RunState:
        ranks, earlier = self.world.group, f"To go back further, move the actor's {path.name} away"
        if not ranks.from_first(path.is_dir()):
            raise InputError(
                f"the critic has no checkpoint {path} to match the actor's; restart it with the --out that it had then"
            )
        if damage := find_damage(path, ranks):
            raise InputError(f"{path} is damaged: {damage}. {earlier}")
        state = ranks.first_does(lambda: read_state(path))
        saved, adapters = state.model_fingerprints.get("critic", ""), describe_adapters(self._source)
        if not (saved.endswith(adapters) and has_fingerprint(self._source, saved.removesuffix(adapters))):
            raise InputError(f"{path} is from another model or other adapters; restart the critic as it was then")
        if stamp is not None and state.data_fingerprint != str(stamp):
            raise InputError(f"{path} was saved by another attempt at that step than the actor's checkpoint. {earlier}")
        return state

    def _create(self) -> None:
        keys, loop = self.settings.model, self.settings.trainer.ppo
        training = Training(keys, Schedule(keys.optim, loop.max_steps), loop.gradient_clip_val, keys.seed)
        engine = create_engine(self._source, keys, self.world, self._dtype, training)
        self._critic = LocalCritic(engine, keys, self._scale)

    def _checkpoints(self, run: int | None) -> Checkpoints:
        folder = self._folder if run is None else self._folder / f"actor_{run:016x}"
        manager = self.settings.exp_manager
        keep_all = manager.checkpoint_callback_params.model_copy(update={"save_top_k": -1})
        return Checkpoints(
            folder, manager.model_copy(update={"checkpoint_callback_params": keep_all}), self.world.group
        )

    def _encode(self, response: Response) -> Ints:
        if not len(ids := self._encoder.scored(response.record, response.text)):
            raise response.record.row.error("there is no text to score")
        check_vocabulary(response.record, ids, self._source.info.vocab_size)
        return ids
