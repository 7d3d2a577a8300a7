"""nemo_aligner and its peers in turn, on the same model, tokens, precision, optimiser and cores.

Each run is a fresh process. Whole steps are timed; loading, tokenising and saving are not.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.speed import machine, races, synthetic, tables
from benchmarks.speed.job import Job
from benchmarks.speed.work import FILES


def run(options: argparse.Namespace, base: Job) -> None:
    contests = races.on_gpu(base) if machine.ON_GPU else races.on_cpu(base)
    alone: dict[str, Callable[[Job], None]] = {"head": tables.head}
    if not machine.ON_GPU:
        alone |= {"layouts": partial(tables.layouts, rounds=options.rounds), "growth": tables.growth}
    parts = [*contests, *alone]
    if unknown := set(options.only or ()) - set(parts):
        sys.exit(f"--only takes {', '.join(parts)}, not {', '.join(unknown)}")
    print(machine.describe())
    for part in options.only or parts:
        if part in alone:
            alone[part](base)
        elif part == "ppo" and not (options.old_trl and (options.old_trl / "trl").is_dir()):
            print("\nPPO is left out: it needs TRL 1.12 in the folder --old-trl")
        elif part == "rollouts" and not shutil.which("llama-server"):
            print("\nRollouts are left out: they need llama.cpp's llama-server on the PATH")
        elif part == "bf16" and not machine.has_bf16():
            print("\nbf16 is left out: this CPU has no instructions for it")
        else:
            contest, library = contests[part], str(options.old_trl.resolve()) if part == "ppo" else None
            tables.race(replace(contest, job=replace(contest.job, library=library)), options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help=f"a folder with {', '.join(FILES)}")
    source.add_argument("--random", choices=synthetic.SHAPES, help="random weights and rows, with no download")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with --data")
    parser.add_argument("--implementation", default="auto", help="ours: auto, native or transformers")
    parser.add_argument("--only", nargs="+", metavar="PART", help="such as sft, dpo, grpo, long, generate or ppo")
    parser.add_argument("--rounds", type=int, default=1, help="times to run ours and the peer's best setting")
    parser.add_argument("--old-trl", type=Path, help="for PPO: where `pip install --no-deps --target` put trl==1.12.0")
    options = parser.parse_args()
    if options.data:
        if missing := [name for name in FILES if not (options.data / name).is_file()]:
            parser.error(f"{options.data} has no {', '.join(missing)}")
        run(options, Job("sft", options.model, str(options.data), implementation=options.implementation))
        return
    with tempfile.TemporaryDirectory() as folder:
        synthetic.write(Path(folder), options.random)
        run(options, Job("sft", folder, folder, implementation=options.implementation))


main()
