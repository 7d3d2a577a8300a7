"""One timed run, in a process of its own."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
LEARNING_RATE, PPO_KL_PENALTY, LORA_RANK = 1e-6, 0.05, 16


@dataclass(frozen=True)
class Job:
    method: str
    model: str
    data: str
    """The folder of the three data files."""
    rows: int = 16
    """In a step."""
    steps: int = 2
    each: int = 1
    """Responses to a prompt."""
    new_tokens: int = 0
    prompt_tokens: int = 0
    """If set, every prompt has this many."""
    bf16: bool = False
    lora: bool = False
    least_shared: bool = False
    """Whether to take the file's stretch of pairs whose prompts are the smallest share of their text."""
    onednn: bool = False
    """Whether all of the process's fp32 products go to oneDNN."""
    implementation: str = "auto"
    """Our side's `model.implementation`."""
    cores: int | None = None
    """If set, the job has this many ranks, with a core each."""
    side: str = "ours"
    settings: dict[str, Any] = field(default_factory=dict)
    library: str | None = None
    """A folder to import from first."""


@dataclass(frozen=True)
class Result:
    seconds: float
    tokens: int
    """Those generated, if any are. Otherwise those of the rows."""
    flops: float
    peak_bytes: int

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Failed(SystemExit):
    """With the end of what the run printed."""


def measure(job: Job) -> Result:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [job.library, str(ROOT), os.environ.get("PYTHONPATH")]))
    }
    if job.cores:
        environment["OMP_NUM_THREADS"] = str(job.cores)
    print(f"running {job.method}, {job.side} {job.settings or ''}", file=sys.stderr, flush=True)
    child = subprocess.run(
        [sys.executable, "-m", "benchmarks.speed.child", json.dumps(asdict(job))],
        env=environment,
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise Failed(f"{job} failed:\n{child.stderr[-6000:]}")
    sys.stderr.writelines(line for line in child.stderr.splitlines(keepends=True) if "failed its check" in line)
    return Result(**json.loads(child.stdout.splitlines()[-1]))
