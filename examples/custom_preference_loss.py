"""A preference loss from outside the package: DPO-Positive, which also keeps the chosen answer from losing probability.

python examples/custom_preference_loss.py MODEL PAIRS.jsonl [OVERRIDE...]
nemo-aligner dpo ... model.dpo.preference_loss=examples/custom_preference_loss.py:dpo_positive
"""

import sys

import torch.nn.functional as F
from torch import Tensor

from nemo_aligner import DPOTrainer, Pairs

PENALTY = 5.0


def dpo_positive(pairs: Pairs) -> Tensor:
    """One loss per pair. Averaging, packing, parallelism and resuming are the trainer's work."""
    lost = (-pairs.chosen.log_ratio).clamp(min=0)
    return -F.logsigmoid(pairs.beta * (pairs.lead - PENALTY * lost))


if __name__ == "__main__":
    model, train, *overrides = sys.argv[1:]
    print(DPOTrainer(model, train, loss=dpo_positive, overrides=overrides).fit().model)
