"""The folder of prepared data. Whichever process takes an entry's lock writes it, and the others wait and map it."""

import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from nemo_aligner.console import log
from nemo_aligner.data.store import Store, is_whole


def cache_folder(setting: str | None) -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nemo_aligner", "data")
    return Path(os.path.expanduser(setting or default))


class Entry:
    def __init__(self, folder: Path, key: str, beat: Callable[[], None]) -> None:
        self.path, self._beat = folder / f"{key}.items", beat
        # One name per node, so that a writer takes over the space of one that was killed.
        self._staging = folder / f"{key}.{socket.gethostname()}.part"

    def open(self) -> Store | None:
        """None if it is missing or damaged."""
        try:
            with self.path.open("rb") as file:
                return Store(file) if is_whole(file, self._beat) else None
        except (OSError, ValueError):
            return None

    @contextmanager
    def locked(self, split: str) -> Iterator[None]:
        """The lock ends with its process, so a killed job leaves none behind."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.path.with_suffix(".lock").open("ab") as lock:
            notice = time.monotonic() + 10
            while not self._take(lock):
                if time.monotonic() > notice:
                    log.info("%s: waiting for the process that is tokenising it", split)
                    notice = float("inf")
                self._beat()
                time.sleep(0.05)
            yield

    def _take(self, lock: IO[bytes]) -> bool:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # a file system without locks: each process writes a copy, and the last one's stays
            self._staging = self._staging.with_suffix(f".{os.getpid()}.part")
        return True

    @contextmanager
    def staged(self) -> Iterator[IO[bytes]]:
        """A file that becomes the entry on `publish`, and is otherwise removed."""
        try:
            with self._staging.open("w+b") as file:
                yield file
        finally:
            self._staging.unlink(missing_ok=True)

    def publish(self) -> None:
        self._staging.replace(self.path)
