"""Tries every causal language model class in Transformers, and prints docs/reference/models.md. Run by `make models`.

    python -m tests.models.sweep [MODEL_TYPE ...]

It fails if a model that we accept gives other results than Transformers.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nemo_aligner import InputError
from nemo_aligner.models.transformers.fallbacks import layout_failure
from nemo_aligner.rollout.builtin.batcher_choice import CACHED, PAGED, UNCACHED, decoding_of
from tests.helpers import any_model

TOLERANCE = 1e-4
TRAINING = {"tree": "shared prefixes", "packed": "packed", "separate": "one at a time"}
GENERATION = {PAGED: "batched", CACHED: "one at a time", UNCACHED: "uncached"}
PAGE = """# Models that run on Transformers' code

`make models` writes this page. For each causal language model class in Transformers {version}, it shrinks the default
config and gives it random weights. It then compares our log-probs, our gradients (through a step and an export) and our
sampler's log-probs with Transformers' eager code, to {tolerance:g} in fp32 on a CPU.

Of {classes} classes, **{right} are right**, {trees} of them with shared prefixes. {refused} are refused, and
{wrong} are wrong. {unbuilt} could not be built tiny, so the sweep says nothing of them.

A checkpoint's own config may turn on features that the default lacks, so
[every run checks its own](../start/models.md). TP and PP say whether that check accepts two tensor-parallel ranks, and
two pipeline stages.

| Model type | Training | Generation | TP | PP |
|---|---|---|---|---|
{rows}

## Refused

| Model type | Why |
|---|---|
{refusals}

{wrong_rows}## Not built

{unbuilt_names}"""


class Result(NamedTuple):
    outcome: str
    details: tuple[str, ...] = ()


def check(name):
    with tempfile.TemporaryDirectory() as scratch:
        try:
            folder = any_model.make(Path(scratch) / "model", name)
        except Exception as error:
            return Result("unbuilt", (repr(error)[:200],))
        try:
            engine = any_model.engine_for(folder)
        except InputError as error:
            return Result("refused", (str(error).replace(f"{folder}: ", "").replace(str(folder), "the model"),))
        gaps = any_model.generation_gap(engine, folder), *any_model.training_gaps(engine, folder, folder / "export")
        if not all(gap <= TOLERANCE for gap in gaps):
            return Result("wrong", (", ".join(f"{gap:.1e}" for gap in gaps),))
        spec = engine.source.spec
        layouts = ("no" if layout_failure(spec, *sizes) else "yes" for sizes in ((2, 1), (1, 2)))
        return Result("right", (TRAINING[spec.packing], GENERATION[decoding_of(spec)], *layouts))


def page(results):
    def rows(outcome):
        found = (f"| `{name}` | {' | '.join(x.details)} |" for name, x in results.items() if x.outcome == outcome)
        return "\n".join(found)

    counts = Counter(each.outcome for each in results.values())
    return PAGE.format(
        version=transformers.__version__,
        tolerance=TOLERANCE,
        classes=len(results),
        trees=sum(each.details[0] == TRAINING["tree"] for each in results.values()),
        rows=rows("right"),
        wrong_rows=f"## Wrong\n\n| Model type | Differences |\n|---|---|\n{rows('wrong')}\n\n" * bool(counts["wrong"]),
        refusals=rows("refused"),
        unbuilt_names=", ".join(f"`{name}`" for name, each in results.items() if each.outcome == "unbuilt"),
        **{outcome: counts[outcome] for outcome in ("right", "refused", "wrong", "unbuilt")},
    )


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    types_by_class = {class_name: name for name, class_name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}
    results = {}
    for name in sys.argv[1:] or sorted(types_by_class.values()):
        try:
            results[name] = check(name)
        except Exception as error:
            results[name] = Result("wrong", (repr(error)[:300],))
        print(name, results[name].outcome, *results[name].details, sep="; ", file=sys.stderr, flush=True)
    print(page(results))
    sys.exit(any(each.outcome == "wrong" for each in results.values()))
