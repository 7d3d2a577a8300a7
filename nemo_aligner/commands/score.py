"""`score`: computes a reward for each row."""

from collections.abc import Iterator

from torch.nn import Module

from nemo_aligner.batch.chunks import chunks
from nemo_aligner.commands.tool import InferenceModelSettings, InferenceSettings, Inputs, Overrides, Tool
from nemo_aligner.config.settings import Timeout
from nemo_aligner.data.encode.encoder import Encoder
from nemo_aligner.data.layouts import Layouts
from nemo_aligner.data.read.python_rows import PathLike
from nemo_aligner.data.records import Row
from nemo_aligner.data.row_counts import report_notes
from nemo_aligner.engine.checks import check_layout
from nemo_aligner.engine.create import compute_dtype
from nemo_aligner.errors import InputError
from nemo_aligner.losses.reward import merge
from nemo_aligner.models.chat_template import named_template
from nemo_aligner.parallel.mesh import World
from nemo_aligner.remote.endpoint import Endpoint
from nemo_aligner.remote.settings import ClientSettings
from nemo_aligner.rewards.base import (
    ClassifierSettings,
    JudgeSettings,
    MergeSettings,
    Response,
    RewardSettings,
    Standardization,
    TokenReward,
)
from nemo_aligner.rewards.combined import Rewards, check_range
from nemo_aligner.rewards.model import ModelReward
from nemo_aligner.rewards.remote import RemoteReward
from nemo_aligner.rewards.resolve import open_rewards
from nemo_aligner.runs.outputs import Line


class ScoreModelSettings(InferenceModelSettings):
    regression: MergeSettings = MergeSettings()
    reward_standardization: Standardization = Standardization()


class ScoreRewardSettings(ClassifierSettings):
    judge: JudgeSettings = JudgeSettings()
    timeout: Timeout = RewardSettings.model_fields["timeout"].default
    """Seconds that a reward function may take for a batch of rows, or the judge for a reply."""


class ScoreSettings(InferenceSettings):
    model: ScoreModelSettings = ScoreModelSettings()
    reward: ScoreRewardSettings = ScoreRewardSettings()
    remote: ClientSettings = ClientSettings()


def _lines(settings: ScoreSettings, rows: list[Row], world: World) -> Iterator[Line]:
    model, layouts = settings.model, Layouts(settings.model.data)
    records = [layouts.read(row) for row in rows]
    name = settings.pretrained_checkpoint.required()
    rewards = open_rewards(
        [name],
        RewardSettings(**dict(settings.reward)),
        model.reward_standardization,
        model.regression.attribute_weights,
        lambda url, weights: RemoteReward(Endpoint(url, "reward", "--model", settings.remote), weights),
        "score",
    )
    if isinstance(reward := rewards.members[0], ModelReward):
        check_layout(model, reward.source, world.group.size)
    if model.data.chat_template:
        if not isinstance(reward, TokenReward):
            raise InputError(f"{name} is no model that runs here, so it has no use for model.data.chat_template")
        reward.encoder.tokenizer.chat_template = named_template(model.data.chat_template)
        reward.encoder = Encoder(reward.encoder.tokenizer, reward.encoder.settings, reward.encoder.stop_ids)
    rewards.check(records)
    report_notes(records)
    rewards.start(world, model, compute_dtype(settings.trainer.precision, world.device))
    for chunk in chunks(records):
        pairs = [Response(record, record.rejected) for record in chunk if record.rejected is not None]
        lines = _scores(
            rewards, [Response(record, record.answer) for record in chunk] + pairs, model.reward_standardization
        )
        rejected = iter(lines[len(chunk) :])
        for record, line in zip(chunk, lines, strict=False):
            yield line if record.rejected is None else {**line, "rejected_reward": next(rejected)["reward"]}


def _scores(rewards: Rewards, responses: list[Response], standardization: Standardization) -> list[Line]:
    mean, std = standardization.mean_and_std()
    if isinstance(reward := rewards.members[0], ModelReward | RemoteReward) and len(reward.attribute_weights) > 1:
        attributes = reward.attributes(responses)
        scores = merge(attributes, reward.attribute_weights).tolist()
        check_range(f"the reward '{reward.name}'", scores, responses)
        merged = zip(scores, attributes.tolist(), strict=True)
        return [{"reward": (score - mean) / std, "attributes": each} for score, each in merged]
    return [{"reward": None if each.total is None else (each.total - mean) / std} for each in rewards.score(responses)]


SCORE = Tool(ScoreSettings, _lines)


def score(
    model: PathLike | Module, inputs: Inputs, *, devices: int | None = None, overrides: Overrides = ()
) -> list[Line]:
    """Score the inputs, and return the lines that `nemo-aligner score` prints.

    `inputs` is a file, or a list of strings or rows.
    """
    return SCORE.call(model, inputs, devices, overrides)
