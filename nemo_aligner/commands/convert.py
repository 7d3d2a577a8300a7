"""`convert`: converts a model between the Hugging Face, `.nemo` and Megatron formats."""

from pathlib import Path
from typing import Literal

import torch

from nemo_aligner.console import log
from nemo_aligner.disk.atomic import has_content
from nemo_aligner.errors import InputError
from nemo_aligner.models.opening import open_files
from nemo_aligner.models.source import ModelSource
from nemo_aligner.runs.write_model import Form, write_model

BiasChoice = Literal["keep", "drop"]


def convert(
    source: str, target: str, form: Form | None = None, dtype: str | None = None, score_bias: BiasChoice | None = None
) -> Path:
    """Convert `source` to `target`. By default the target's name decides the format, and tensors keep their dtype."""
    path = Path(target).expanduser().absolute()
    if (form := form or ("nemo" if path.suffix == ".nemo" else "hf")) != "nemo" and path.suffix == ".nemo":
        raise InputError(f"a target that ends in .nemo is an archive; give --to {form} a folder's name")
    if form == "nemo" and path.suffix != ".nemo":
        raise InputError(f"an archive's name must end in .nemo, as in {target}.nemo")
    if path.exists() if form == "nemo" else has_content(path):
        raise InputError(f"{target} exists already; remove it, or give another target")
    model = _with_chosen_bias(ModelSource.open(open_files(source)), form, score_bias)
    write_model(model, path, form, getattr(torch, dtype) if dtype else None)
    return path


def _with_chosen_bias(source: ModelSource, form: Form, choice: BiasChoice | None) -> ModelSource:
    """Keep or drop a reward head's bias. Transformers' heads have none, and no weight after an RMS norm mimics it."""
    if not source.info.scalar_bias or choice == "keep" or (choice is None and form != "hf"):
        return source
    bias = source.reader()("score.bias")
    if bias.any():
        if choice is None:
            raise InputError(
                f"the reward head of {source.files.name} has a bias, which Transformers would ignore, and so give "
                "other rewards. Every command here reads that model as it is. To convert it, give --score-bias drop, "
                "which shifts the rewards and keeps their order, or --score-bias keep, and add score.bias to the logits"
            )
        log.info("the outputs are now the source's minus %s", bias.tolist())
    return source.without_scalar_bias()
