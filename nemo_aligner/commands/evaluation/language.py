"""Evaluates a language model: loss, preference accuracy, reward, pass@k, response length and KL."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict

from nemo_aligner.commands.evaluation.figures import ROLES, Evaluation, win
from nemo_aligner.commands.evaluation.finished_run import Start
from nemo_aligner.commands.evaluation.intervals import NOT_NEGATIVE, SHARE, UNBOUNDED, Observation
from nemo_aligner.commands.evaluation.passing import add_pass_rates
from nemo_aligner.commands.evaluation.policies import Measured, Policies
from nemo_aligner.commands.evaluation.rows import HeldOut, prompt_of
from nemo_aligner.commands.evaluation.settings import EvalSettings
from nemo_aligner.engine.checks import check_layout
from nemo_aligner.engine.create import compute_dtype
from nemo_aligner.errors import InputError
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.mesh import World
from nemo_aligner.remote.endpoint import Endpoint
from nemo_aligner.rewards.base import Score
from nemo_aligner.rewards.combined import Rewards
from nemo_aligner.rewards.function import RewardFunction
from nemo_aligner.rewards.model import ModelReward
from nemo_aligner.rewards.remote import RemoteReward
from nemo_aligner.rewards.resolve import open_rewards
from nemo_aligner.rollout.episodes.player import Episode
from nemo_aligner.rollout.episodes.toolbox import GivenTools
from nemo_aligner.runs.outputs import Line
from nemo_aligner.training.online.attempts import response_of


class LanguageComparison:
    """Compares a language model with its base. The constructor validates the inputs; no weights load before `run`."""

    def __init__(
        self,
        settings: EvalSettings,
        world: World,
        base: Start | None,
        rows: HeldOut,
        result: Evaluation,
        rewards: Sequence[str | RewardFunction],
        tools: GivenTools,
    ) -> None:
        self.settings, self.world, self.rows, self.result = settings, world, rows, result
        self.policies = Policies(settings, world, base, rows, tools)
        self.prompted = [rows.records[index] for index, _, _ in self.policies.requests]
        has_reward = rewards or settings.reward.source or self.policies.toolbox.environment.reward_name
        self.rewards = self._open_rewards(rewards) if has_reward else None
        if settings.eval.asks_for_passes and not has_reward:
            raise InputError("pass@k needs a reward that says which responses are right; pass one, as in --reward math")
        self.lines: dict[int, Line] = defaultdict(lambda: defaultdict(list))

    def _open_rewards(self, given: Sequence[str | RewardFunction]) -> Rewards:
        settings, encoder = self.settings, self.policies.encoder
        if not self.prompted:
            raise InputError(
                "--reward scores sampled responses; it needs rows with prompts, and eval.num_responses > 0"
            )
        rewards = open_rewards(
            given,
            settings.reward,
            settings.reward.standardization,
            None,
            lambda url, weights: RemoteReward(Endpoint(url, "reward", "--reward", settings.remote), weights, encoder),
            played_in=self.policies.toolbox.environment or None,
        )
        for reward in rewards.members:
            if isinstance(reward, ModelReward):
                check_layout(settings.model, reward.source, self.world.group.size)
        rewards.check(self.prompted)
        return rewards

    def run(self) -> None:
        """Measure the models and fill in the result. Collective."""
        if self.rewards:
            dtype = compute_dtype(self.settings.trainer.precision, self.world.device)
            self.rewards.start(self.world, self.settings.model, dtype)
        with closing(self.policies.toolbox):
            sides = self.policies.measure(self._scores)
        self.result.notes += self.policies.notes
        self._answers(sides)
        if self.prompted:
            self._responses(sides)
        self.result.rows = [{"row": self.rows.records[i].row.where, **self.lines[i]} for i in sorted(self.lines)]

    def _answers(self, sides: Sequence[Measured]) -> None:
        losses, likelier = ([list[Observation]() for _ in sides] for _ in range(2))
        preferred = []
        for index, row in self.policies.answered.items():
            for each in row:
                line: Line = {"tokens": sum(len(sample.sources) for sample in each.answer)}
                leads = []
                for role, side, loss, accuracy in zip(ROLES, sides, losses, likelier, strict=False):
                    line[role] = {"logprob": (chosen := sum(map(side.logprobs.__getitem__, each.answer)))}
                    loss.append(Observation(each.prompt, -chosen, line["tokens"]))
                    if each.rejected:
                        line[role]["rejected_logprob"] = rejected = sum(map(side.logprobs.__getitem__, each.rejected))
                        accuracy.append(Observation(each.prompt, win(chosen, rejected)))
                        leads.append(chosen - rejected)
                if len(leads) > 1:
                    preferred.append(Observation(each.prompt, win(*leads)))
                self.lines[index]["answers"].append(line)
        self.result.add("loss", losses, NOT_NEGATIVE)
        self.result.add("likelihood_accuracy", likelier, SHARE)
        self.result.add("preference_accuracy", [preferred], SHARE)
        if preferred:
            self.result.notes.append(
                "Preference accuracy: how often training raised the chosen answer's log-prob more than the other's."
            )

    def _responses(self, sides: Sequence[Measured]) -> None:
        prompts, result = list(map(prompt_of, self.prompted)), self.result
        lines: list[Line] = [{} for _ in prompts]
        for role, side in zip(ROLES, sides, strict=False):
            for line, done in zip(lines, side.responses, strict=True):
                line[role] = {"response": done.text, "length": len(done.generated), "finished": done.finished}
                line[role]["token_ids"] = done.generated.tolist()
                line[role] |= {"messages": done.messages, **asdict(done.counts)} if done.counts else {}
            for line, reward in zip(lines, side.rewards, strict=False):
                line[role]["reward"] = reward
        for (index, prompt, _), line in zip(self.policies.requests, lines, strict=True):
            self.lines[index]["prompt_ids"] = prompt.context.ids
            self.lines[index]["responses"].append(line)

        def column(name: str) -> list[list[Observation]]:
            """Each model's observations of `name`, over the responses for which both models have a value."""
            rows = [[line[role].get(name) for role in ROLES[: len(sides)]] for line in lines]
            both = [(prompt, row) for prompt, row in zip(prompts, rows, strict=True) if None not in row]
            return [[Observation(prompt, row[side]) for prompt, row in both] for side in range(len(sides))]

        if self.rewards:
            self._rewards(column("reward"))
            rows = [(index, prompt) for (index, _, _), prompt in zip(self.policies.requests, prompts, strict=True)]
            add_pass_rates(result, self.settings.eval, rows, [side.rewards for side in sides])
        result.add("length", column("length"), NOT_NEGATIVE)
        result.add("finished", column("finished"), SHARE)
        for name in ("turns", "tool_calls", "tool_failures"):
            result.add(name, column(name), NOT_NEGATIVE)
        result.add("cut_short", column("cut_short"), SHARE)
        per_token = []
        for place, logprob in sides[0].sampled_logprobs.items():
            lines[place]["kl"] = kl = logprob - sides[-1].sampled_logprobs[place]
            per_token.append(Observation(prompts[place], kl, lines[place]["model"]["length"]))
        result.add("kl", [[each._replace(weight=1) for each in per_token]])
        result.add("kl_per_token", [per_token])
        self._describe_sampling(len(prompts) - len(per_token) if len(sides) > 1 else 0)

    def _scores(self, episodes: Divided[Episode]) -> list[Score]:
        if self.rewards is None:
            return []
        mean, std = self.settings.reward.standardization.mean_and_std()
        verdicts = self.rewards.score_each(episodes.map(response_of)).gathered()
        return [None if each.total is None else (each.total - mean) / std for each in verdicts]

    def _rewards(self, sides: Sequence[Sequence[Observation]]) -> None:
        is_share = all(each.total in SHARE for side in sides for each in side)
        self.result.add("reward", sides, SHARE if is_share else UNBOUNDED)
        if unscored := len(self.prompted) - len(sides[0]):
            self.result.notes.append(f"{unscored} responses are left out of the reward, since it gave None.")
        if len(sides) > 1 and sides[0]:
            wins = [own._replace(total=win(own.total, other.total)) for own, other in zip(*sides, strict=True)]
            self.result.add("win_rate", [wins], SHARE)
            won, tied, lost = (sum(each.total == outcome for each in wins) for outcome in (1, 0.5, 0))
            self.result.notes.append(f"Against the base's response: {won} won, {tied} tied, {lost} lost.")

    def _describe_sampling(self, without_kl: int) -> None:
        inference, notes = self.settings.model.inference, self.result.notes
        params, most = inference.sampling_params, inference.max_new_tokens(self.policies.length)
        how = "greedy" if params.use_greedy else f"sampled at temperature {params.temperature:g}"
        notes.append(f"Responses are {how}, and cut off at {most} tokens.")
        if "kl" in self.result.figures and (params.sampling.is_filtered or inference.length_params.min_length > 1):
            notes.append("These settings do not draw from the model's own distribution, so KL is only a log-ratio.")
        if without_kl:
            notes.append(f"{without_kl} responses are left out of KL, since they hold an id that the base lacks.")
