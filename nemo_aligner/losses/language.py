"""Next-token prediction."""

from nemo_aligner.batch.outputs import Outputs
from nemo_aligner.batch.sample import Sample
from nemo_aligner.losses.base import Loss, Mean


class NextTokenLoss(Loss[Sample]):
    def __init__(self, per_sequence: bool = False) -> None:
        self.per_sequence = per_sequence

    def __call__(self, outputs: Outputs[Sample]) -> dict[str, Mean]:
        if self.per_sequence:
            return {"loss": Mean(-outputs.sample_means(outputs.values), "samples", weight=1)}
        return {"loss": Mean(-outputs.values, "tokens", weight=1)}
