"""Statistics of a rollout, and warnings when it gives no learning signal."""

import math
from collections import Counter
from itertools import chain
from statistics import fmean, pstdev

from nemo_aligner.console import log
from nemo_aligner.losses.base import Metrics
from nemo_aligner.training.online.attempts import Outcomes, is_flat, known_mean
from nemo_aligner.training.online.settings import RolloutSettings


def statistics(groups: Outcomes) -> Metrics:
    attempts = list(chain(*groups))
    known = [each.reward for each in attempts if each.reward is not None]
    metrics = {
        "rewards": known_mean(known),
        "rewards_std": pstdev(known) if known else math.nan,
        "rollout_size": len(attempts),
        "prompt_lengths": fmean(each.prompt_length for each in attempts),
        "generation_length": fmean(each.length for each in attempts),
        "response_lengths": fmean(each.prompt_length + each.length for each in attempts),
        "fraction_of_samples_properly_ended": fmean(each.finished for each in attempts),
        "fraction_unscored": 1 - len(known) / len(attempts),
    }
    if episodes := [each.episode for each in attempts if each.episode]:
        metrics |= {x: fmean(getattr(each, x) for each in episodes) for x in ("turns", "tool_calls", "tool_failures")}
        metrics["fraction_of_episodes_cut_short"] = fmean(each.cut_short for each in episodes)
    if len(names := attempts[0].reward_parts) > 1:
        metrics |= {f"rewards/{name}": known_mean(each.reward_parts[name] for each in attempts) for name in names}
    for name in dict.fromkeys(name for each in attempts for name in each.logged_metrics):
        metrics[name] = known_mean(each.logged_metrics.get(name) for each in attempts)
    if len(groups[0]) > 1:
        metrics["fraction_of_flat_groups"] = fmean(map(is_flat, groups))
    return metrics


class Warnings:
    """Warns of unhealthy rollouts: when a problem first appears, and after 10, 100, 1000... steps of it in a row."""

    def __init__(self, section: str, settings: RolloutSettings, max_new_tokens: int) -> None:
        self._key, self._settings, self._max_new_tokens = f"model.{section}", settings, max_new_tokens
        self._streaks: Counter[str] = Counter()
        self._said: set[str] = set()

    def review(self, groups: Outcomes, gap: float, gap_limit: float) -> None:
        found = {"signal": self._missing_signal(groups)}
        if gap > gap_limit:
            found["gap"] = f"sampler and trainer log-probs differ by {gap:.3g}, so training is off-policy"
        if (masked := fmean(each.masked for each in chain(*groups))) >= 0.9:
            found["unfinished"] = (
                f"{masked:.0%} of the responses were cut off at {self._max_new_tokens} tokens, and give the policy no "
                f"gradient. Raise {self._key}.length_params.max_length, or set {self._key}.mask_unfinished=false"
            )
        self._streaks = Counter({topic: self._streaks[topic] + 1 for topic, message in found.items() if message})
        for topic, streak in self._streaks.items():
            if topic not in self._said or (streak > 1 and str(streak).rstrip("0") == "1"):
                log.warning("%s%s", f"for {streak} steps in a row: " if streak > 1 else "", found[topic])
                self._said.add(topic)

    def _missing_signal(self, groups: Outcomes) -> str | None:
        attempts, grouped = list(chain(*groups)), len(groups[0]) > 1
        rewards = {each.reward for each in attempts} - {None}
        if not rewards:
            return "every reward of a rollout was None, which teaches nothing. Check that the rows have what it needs"
        if len(rewards) == 1 and all(each.episode and each.episode.cut_short for each in attempts):
            return (
                "every episode was cut short and got the same reward, so the reward teaches nothing. Raise "
                f"{self._key}.length_params.max_length, which counts the tools' results too, or {self._key}.max_turns"
            )
        if grouped and all(len({each.checksum for each in group}) == 1 for group in groups):
            cause = "use_greedy is on" if self._settings.sampling_params.use_greedy else "raise the temperature"
            return f"each prompt's responses were the same, so the reward teaches nothing; {cause}"
        if len(rewards) == 1 and len(attempts) > 1:
            return (
                f"every response of a rollout got the reward {rewards.pop():g}, so the reward teaches nothing. If this "
                "lasts, read samples.jsonl: the reward may be wrong, or the task too hard or too easy for this model"
            )
        if grouped and all(map(is_flat, groups)):
            return (
                "each prompt's responses all got the same reward, so it teaches nothing: they are compared only with "
                f"each other. If this lasts, raise {self._key}.num_rollouts_per_prompt, or give partial credit"
            )
        advantages = [each.advantage for each in attempts if each.is_trained_on]
        if advantages and not any(advantages):
            if not any(each.masked for each in attempts):
                return "every advantage was 0 although the rewards differed, so the reward teaches nothing"
            return (
                "the rewards differed only through responses that were cut off and masked, so the reward teaches "
                f"nothing. Raise {self._key}.length_params.max_length, or set {self._key}.mask_unfinished=false"
            )
        return None
