"""Runs each part of the benchmark, and prints its table in Markdown."""

import sys
from dataclasses import replace

from benchmarks.speed import machine
from benchmarks.speed.job import Failed, Job, Result, measure
from benchmarks.speed.races import Race
from nemo_aligner.kernels.products import onednn_is_faster

# Dense bf16 FLOP/s in NVIDIA's data sheets, for the SXM cards.
_RATED = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _header(title: str, first: str, *others: str) -> None:
    print(f"\n### {title}\n")
    _row(first, *others)
    _row("---", *["--:"] * len(others))


def race(contest: Race, rounds: int) -> None:
    """Later rounds repeat ours and the peer's best setting, and each keeps its fastest. A setting may fail.

    Where we send products to oneDNN, which PyTorch does not by default, the best setting also runs with that.
    """
    jobs = {"nemo_aligner": replace(contest.job, library=None)}
    jobs |= {
        name: replace(contest.job, side=contest.side, settings=settings) for name, settings in contest.peers.items()
    }
    peak = machine.matmul_rate(contest.job.bf16)
    results = {"nemo_aligner": measure(jobs["nemo_aligner"])}
    peak = (peak + machine.matmul_rate(contest.job.bf16)) / 2  # before and after, since a shared machine drifts
    for name in contest.peers:
        try:
            results[name] = measure(jobs[name])
        except Failed as failure:
            print(failure, file=sys.stderr)
    best = max(results.keys() & contest.peers, key=lambda name: results[name].rate, default=None)
    rivals = [best] if best else []
    if best and contest.side == "peers" and not contest.job.bf16 and onednn_is_faster():
        rivals.append(name := f"{best}, with oneDNN")
        jobs[name] = replace(jobs[best], onednn=True)
        results[name] = measure(jobs[name])
    for name in ["nemo_aligner", *rivals] * (rounds - 1):
        results[name] = max(results[name], measure(jobs[name]), key=lambda result: result.rate)

    _header(contest.title, "Run", "Tokens", "Seconds", "Tokens/s", "Peak GB", f"Share of {peak / 1e9:,.0f} GFLOP/s")
    for name, each in results.items():
        figures = f"{each.tokens:,}", f"{each.seconds:.1f}", f"{each.rate:,.1f}", f"{each.peak_bytes / 1e9:.2f}"
        _row(name, *figures, f"{each.flops / each.seconds / peak:.0%}")
    for name in (name for name in jobs if name not in results):
        _row(name, "failed", *[""] * 4)
    ours = results["nemo_aligner"]
    for name in rivals:
        speed, memory = ours.rate / results[name].rate, ours.peak_bytes / results[name].peak_bytes
        print(f"\n{speed:.2f}x the speed and {memory:.2f}x the memory of {name}")
    for rated in (rated for name, rated in _RATED.items() if name in machine.describe()):
        print(f"MFU: {ours.flops / ours.seconds / rated:.0%}")


def layouts(base: Job, rounds: int) -> None:
    job = replace(base, method="sft", rows=16, steps=3, cores=2)
    jobs = {"One rank": replace(job, cores=1), "DP 2": job}
    for name, key in (("TP 2", "tensor"), ("PP 2", "pipeline")):
        jobs[name] = replace(job, settings={f"model.{key}_model_parallel_size": 2})
    times = [{name: measure(each).seconds for name, each in jobs.items()} for _ in range(rounds)]
    fastest = {name: min(seconds[name] for seconds in times) for name in jobs}
    _header("SFT with one core a rank", "Layout", "Seconds", "Against one rank")
    for name, seconds in fastest.items():
        _row(name, f"{seconds:.1f}", f"{fastest['One rank'] / seconds:.2f}x")


def growth(base: Job) -> None:
    sft = replace(base, method="sft", rows=8, steps=2)
    # Both sizes fill the generator's slots and several micro-batches, which are what bounds the memory.
    slots = {"model.grpo.rollout_micro_batch_size": 16}
    grpo = replace(base, method="grpo", rows=2, steps=1, each=8, new_tokens=64, settings=slots)
    _header("Ten times the work", "Ten times the", "Needed FLOPs", "Time", "Peak GB")
    small: dict[str, Result] = {job.method: measure(job) for job in (sft, grpo)}
    for name, job in (
        ("rows in an SFT step", replace(sft, rows=80)),
        ("SFT steps", replace(sft, steps=20)),
        ("samples in a GRPO step", replace(grpo, rows=20)),
    ):
        before, after = small[job.method], measure(job)
        memory = f"{before.peak_bytes / 1e9:.2f} to {after.peak_bytes / 1e9:.2f}"
        _row(name, f"{after.flops / before.flops:.1f}x", f"{after.seconds / before.seconds:.1f}x", memory)


def head(base: Job) -> None:
    vocabulary, targets = 150_000, 4096
    idle, busy = (
        measure(replace(base, method="head", rows=1, settings={"vocabulary": vocabulary, "targets": count}))
        for count in (1, targets)
    )
    extra = busy.peak_bytes - idle.peak_bytes
    _header("The head's memory", "Vocabulary x targets", "MB beyond the weight and its gradient", "Of the fp32 logits")
    _row(f"{vocabulary:,} x {targets:,}", f"{extra / 1e6:.0f}", f"{extra / (4 * vocabulary * targets):.0%}")
