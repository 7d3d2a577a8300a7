"""Checksums that show whether a checkpoint's files have changed since they were written."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

FILE = "checksums.json"
Checksums = dict[str, dict[str, int]]


def measure(paths: Iterable[Path]) -> Checksums:
    checksums = {}
    for path in paths:
        crc = 0
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                crc = zlib.crc32(block, crc)
            checksums[path.name] = {"bytes": file.tell(), "crc32": crc}
    return checksums


def write(folder: Path, measured: Iterable[Checksums]) -> None:
    """Write the checksum file, from the ranks' `measured` checksums and those of the folder's other files."""
    known = {name: entry for each in measured for name, entry in each.items()}
    known |= measure(path for path in folder.iterdir() if path.name not in known)
    (folder / FILE).write_text(json.dumps(known, indent=2, sort_keys=True))


def unlisted_files(folder: Path) -> list[Path]:
    """The files that the checksum file does not list, which a user added. All files, if it cannot be read."""
    try:
        listed = {FILE, *json.loads((folder / FILE).read_bytes())}
    except (OSError, ValueError, TypeError):
        listed = set()
    return [path for path in folder.glob("*") if path.name not in listed]


def find_damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """Check this rank's share of the files. Returns a description of the first damaged one, or None."""
    try:
        saved = sorted(json.loads((folder / FILE).read_bytes()).items())
        return next(filter(None, (_damage(folder / name, entry) for name, entry in saved[rank::ranks])), None)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"{FILE} is missing or cannot be read"


def _damage(path: Path, saved: Mapping[str, int]) -> str | None:
    try:
        if (size := path.stat().st_size) != saved["bytes"]:
            return f"{path.name} has {size:,} bytes, not {saved['bytes']:,}"
        return None if measure([path])[path.name] == saved else f"{path.name} does not match its checksum"
    except OSError as error:
        return f"cannot read {path.name} ({error.strerror})"
