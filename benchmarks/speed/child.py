"""Runs the job in its argument, and prints the result."""

import gc
import json
import os
import resource
import sys
import tempfile
from dataclasses import asdict, replace
from importlib import import_module
from unittest import mock

import torch

from benchmarks.speed.job import Job, Result
from benchmarks.speed.work import Work


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def run(job: Job) -> Result:
    work = Work(job)
    with tempfile.TemporaryDirectory() as out:
        seconds = getattr(import_module(f"benchmarks.speed.{job.side}"), job.method)(job, work, out)
    return Result(seconds, work.tokens(), work.flops(), work.server_bytes or peak_bytes())


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    if job.onednn:  # as `nemo_aligner.kernels.products` explains, they stay in fp32
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    if job.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: job.cores])
    if torch.cuda.is_available():
        if job.side == "ours":  # saving is not timed, and a large model's would outlast its steps
            mock.patch("nemo_aligner.training.export.write_final_weights").start()
        run(replace(job, steps=1))  # compiles kernels
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    print(json.dumps(asdict(run(job))))
