"""pass@k: the chance that at least one of k responses to a prompt is right."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from nemo_aligner.commands.evaluation.figures import Evaluation
from nemo_aligner.commands.evaluation.intervals import SHARE, Observation
from nemo_aligner.commands.evaluation.settings import ComparisonSettings
from nemo_aligner.rewards.base import Score


def pass_at(k: int, responses: int, right: int) -> float:
    """The unbiased estimate: the share of all choices of k of the responses that include a right one."""
    return 1 - math.comb(responses - right, k) / math.comb(responses, k)


def add_pass_rates(
    result: Evaluation, keys: ComparisonSettings, rows: Sequence[tuple[int, Hashable]], sides: Sequence[Sequence[Score]]
) -> None:
    """`rows` has each response's row and prompt, and `sides` each model's reward for it."""
    count, scored = keys.num_responses, defaultdict(list)
    for row, *rewards in zip(rows, *sides, strict=True):
        if None not in rewards:
            scored[row].append(rewards)
    if keys.pass_reward is None and any(x not in SHARE for each in scored.values() for both in each for x in both):
        if keys.pass_at_k:
            result.notes.append("There is no pass@k, since the rewards are not all 0 or 1; set eval.pass_reward.")
        return
    least, is_wanted = (1, count > 1) if keys.pass_reward is None else (keys.pass_reward, True)
    usual = {count, *(2**power for power in range(count.bit_length()))} if is_wanted else ()
    for k in sorted(set(keys.pass_at_k or usual)):
        enough = [(prompt, each) for (_, prompt), each in scored.items() if len(each) >= k]
        result.add(
            f"pass@{k}",
            [
                [
                    Observation(prompt, pass_at(k, len(each), sum(x[side] >= least for x in each)))
                    for prompt, each in enough
                ]
                for side in range(len(sides))
            ],
            SHARE,
        )
