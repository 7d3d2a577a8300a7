"""Jobs of several processes under real launchers, and what they must do when signalled or when a rank fails."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from nemo_aligner.cli.main import main
from tests.helpers import runs, tiny
from tests.helpers.servers import free_port

SCRIPTED = runs.python(Path(__file__).with_name("scripted.py"))
LOST_CONNECTION = ("Connection closed", "Connection reset", "gloo/transport")
PAUSE = 0.2  # between looks at a job, each of which reads all of /proc or starts squeue


def require(*programs):
    """Root, and these programs."""
    missing = [name for name in programs if not shutil.which(name)] + ["root"] * (os.geteuid() != 0)
    if missing:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {', '.join(missing)}")


def torchrun(*options):
    return runs.python("-m", "torch.distributed.run", *options, "--no-python")


def local_torchrun():
    return torchrun("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")


def sft(model, folder, out):
    """Six steps over two epochs, which validate and save at every second one."""
    train = tiny.write_rows(folder / "train.jsonl", tiny.chat_rows(20))
    val = tiny.write_rows(folder / "val.jsonl", tiny.chat_rows(4, seed=1))
    words = ["sft", "--model", model, "--train", train, "--val", val, "--out", folder / out, "trainer.max_steps=6"]
    words += ["trainer.sft.val_check_interval=2", "model.global_batch_size=8", "model.optim.lr=1e-3"]
    return [*map(str, words), "exp_manager.create_tensorboard_logger=false"]


def uninterrupted(model, folder):
    """On two ranks."""
    assert main([*sft(model, folder, "whole"), "--devices=2"]) == 0
    return folder / "whole"


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step_*"))


class Job:
    """A command and all that it starts. Launchers put ranks in other sessions, so they are known by a variable."""

    def __init__(self, folder, *words, **environment):
        self.mark = f"{folder}-{time.monotonic_ns()}"
        self.log = Path(f"{folder}/job-{time.monotonic_ns()}.log")
        environment |= {"TEST_JOB": self.mark, "PYTHONPATH": runs.python_path()}
        with self.log.open("w") as log:
            self.process = runs.start_command(
                launcher=list(map(str, words)), environment=environment, stdout=log, stderr=log, cwd=runs.ROOT
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.members():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    @property
    def output(self):
        return self.log.read_text()

    def members(self):
        """Their process ids. The command is asked directly, since /proc shows no variables while a program loads."""
        found = {self.process.pid} if self.process.poll() is None else set()
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"TEST_JOB={self.mark}".encode() in path.read_bytes().split(b"\0"):
                    found.add(int(path.parent.name))
        return found

    def wait_for(self, condition):
        runs.wait_until(lambda: condition() or not self.members(), 300, PAUSE)
        assert condition(), self.output

    def waiting_ranks(self, run, count=2):
        """Their process ids."""
        files = [run / f"waiting-{rank}" for rank in range(count)]
        self.wait_for(lambda: all(file.exists() and file.read_text() for file in files))
        return [int(file.read_text()) for file in files]

    def end(self, seconds=300):
        """The exit status, once no process is left."""
        try:
            status = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            pytest.fail(f"still running after {seconds} s:\n{self.output}")
        runs.wait_until(lambda: not self.members(), seconds, PAUSE)
        return status


def assert_fails_whole(job, run, *causes):
    """Within a minute of the fault, showing one of these causes, once."""
    job.wait_for((run / "failed").exists)
    status = job.end(60)
    assert time.time() - (run / "failed").stat().st_mtime < 60
    assert status != 0 and any(job.output.count(cause) == 1 for cause in causes), job.output
    assert not any(words in job.output for words in LOST_CONNECTION), job.output


def assert_goes_on_to(whole, model, folder):
    """The run stopped at step 3, and ends as if it had not."""
    run = folder / "run"
    assert saved_steps(run) == [2, 3] and not (run / "model").exists()
    times = runs.series(run, "train/step_time")
    assert main([*sft(model, folder, "run"), "--devices=2"]) == 0
    assert runs.series(run, "train/step_time")[:3] == times
    runs.assert_same_run(run, whole, exact=True)
