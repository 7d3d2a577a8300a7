"""Chooses the folders of a sweep's jobs. A name ends in a hash of the job's settings, so no other job resumes there."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from nemo_aligner.config.overrides import Override
from nemo_aligner.config.settings import leaves
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.errors import InputError
from nemo_aligner.redaction import presentable, without_secrets
from nemo_aligner.runs.folder import named_folder, new_folder
from nemo_aligner.runs.record import read_record
from nemo_aligner.runs.report.comparison import short_names
from nemo_aligner.training.settings import RunSettings, default_settings

# The keys that may change while a job stays the same job: its logs, its length, and how the work is divided.
_KEYS_THAT_MAY_CHANGE = re.compile(
    r"exp_manager\.(?!resume_from_checkpoint).+|trainer\.(devices|num_nodes|gpu_memory_gib|(\w+\.)?max_(steps|epochs))"
    rf"|\w+\.({'|'.join(LayoutSettings.model_fields)})|model\.data\.index_mapping_dir"
)
_LONGEST_VALUE, _LONGEST_LABEL = 24, 100


def sweep_folder(jobs: Sequence[RunSettings]) -> Path:
    named = list(dict.fromkeys(named_folder(each.exp_manager, each.section) for each in jobs))
    if len(named) > 1:
        raise InputError(f"the jobs name different folders, {named[0]} and {named[1]}; give the sweep one --out")
    folder = named[0] or new_folder(f"{jobs[0].section}-sweep")
    if read_record(folder):
        raise InputError(f"{folder} holds a single run; give the sweep a new --out")
    return folder


def job_folders(parent: Path, jobs: Sequence[RunSettings], swept: Sequence[Sequence[Override]]) -> list[Path]:
    """A job keeps the folder that has its hash, even if an earlier sweep over other keys gave it another name."""
    defaults, *values = (_values(each) for each in (default_settings(jobs[0]), *jobs))
    varied = {key for own in values for key in own if any(own[key] != other.get(key) for other in values)}
    folders: dict[str, Path] = {}
    for own, choices in zip(values, swept, strict=True):
        # Defaults are left out, so that a release with new keys finds the same folders. A key that may change is hashed
        # only if it is swept. It is then hashed even at its default value; otherwise that job would have the same hash
        # as a job of a sweep that does not vary the key.
        given = {
            k: x
            for k, x in own.items()
            if (k in varied if _KEYS_THAT_MAY_CHANGE.fullmatch(k) else x != defaults.get(k))
        }
        ending = hashlib.sha256(json.dumps([jobs[0].section, given], sort_keys=True).encode()).hexdigest()[:8]
        new = parent / f"{_label(choices) or jobs[0].section}_{ending}"
        if ending in folders:
            raise InputError(
                f"jobs {list(folders).index(ending) + 1} and {len(folders) + 1} have the same settings, apart from any "
                f"secrets ({_label(choices)}); remove one of the values"
            )
        folders[ending] = min(parent.glob(f"*_{ending}"), default=new)
    return list(folders.values())


def _values(settings: RunSettings) -> dict[str, object]:
    return dict(leaves(without_secrets(settings.model_dump(mode="json"))))


def _label(choices: Sequence[Override]) -> str:
    """Such as `lr-1e-05_seed-2`. It has no character that a shell or an override would need quoted."""
    names, parts = short_names([each.key for each in choices]), []
    for name, each in zip(names, choices, strict=True):
        value = presentable(str(without_secrets(each.value, each.key)))
        parts.append(f"{_plain(name)}-{_plain(value)[-_LONGEST_VALUE:]}")
    return "_".join(parts)[:_LONGEST_LABEL]


def _plain(text: str) -> str:
    return "-".join(re.findall(r"[\w.+-]+", text, re.ASCII))
