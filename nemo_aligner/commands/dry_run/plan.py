"""Builds the dry run's plan: steps, memory per rank, and another layout if the given one does not fit."""

import os
import resource
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from nemo_aligner.commands.dry_run.memory import Estimator, Layouts, RankMemory, Saves
from nemo_aligner.commands.dry_run.search import Remedy, Suggestion, suggest, with_smaller_rollouts
from nemo_aligner.commands.dry_run.workload import BYTES_PER_TOKEN, Longest, Workload, survey
from nemo_aligner.data.order import DataOrder
from nemo_aligner.data.splits import split_records
from nemo_aligner.engine.create import compute_dtype
from nemo_aligner.engine.estimate.shards import Split
from nemo_aligner.models.lora.adapters import adapt
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.launch.job import world_size
from nemo_aligner.runs.folder import named_folder
from nemo_aligner.training.algorithm import Algorithm, Given, length_limit
from nemo_aligner.training.roles import Role, StepOutline, check_roles
from nemo_aligner.training.settings import RunSettings, report_length_cap
from nemo_aligner.training.summary import describe_disk, describe_rates

GIB = 1 << 30
USABLE = 0.9
"""The usable share of memory. The rest is for fragmentation, and the CUDA context and NCCL or the operating system."""
_GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Device:
    """The hardware that the dry run plans for."""

    kind: torch.device
    dtype: torch.dtype
    memory: int
    """The bytes of memory per rank."""
    description: str

    @classmethod
    def of(cls, settings: RunSettings, devices: int) -> "Device":
        precision, gpu, cpu = settings.trainer.precision, torch.device("cuda"), torch.device("cpu")
        if size := settings.trainer.gpu_memory_gib:
            return cls(gpu, compute_dtype(precision or "bf16", gpu), int(size * GIB), f"a GPU of {size:g} GiB")
        if torch.cuda.is_available():
            local = torch.cuda.get_device_properties(0)
            description = f"{local.name}, {local.total_memory / GIB:.0f} GiB"
            return cls(gpu, compute_dtype(precision, gpu), local.total_memory, description)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // devices
        return cls(cpu, compute_dtype(precision, cpu), memory, f"the CPU, with {memory / GIB:.1f} GiB for each")


@dataclass(frozen=True)
class Plan:
    """Everything that the dry run reports."""

    settings: RunSettings
    roles: list[Role]
    step: StepOutline
    device: Device
    nodes: int
    devices: int
    layouts: Layouts
    rows: int | None
    steps: int | None
    micro_batch_tokens: int
    stages: list[RankMemory]
    fits: bool
    suggestion: Suggestion | None
    """A layout that fits, if the given one does not and the search found one."""
    notes: list[str]
    summary: list[str]
    """Lines that describe the learning rates and the disk space."""

    @property
    def peak(self) -> int:
        return max(stage.peak for stage in self.stages)


def make_plan(algorithm: type[Algorithm[Any, Any]], settings: RunSettings, given: Given) -> Plan:
    nodes, devices = settings.trainer.num_nodes or 1, settings.trainer.devices or world_size(None)
    if not settings.trainer.devices:  # a launcher's world size counts all nodes
        devices = max(devices // nodes, 1)
    algorithm = algorithm.variant(settings)
    policy = algorithm.planned_policy(settings)
    roles = _with_adapters(algorithm.roles(settings, given, policy, None), settings)
    step, device, ranks = algorithm.step_outline(settings, given), Device.of(settings, devices), nodes * devices
    settings = algorithm.with_learning_rates(settings, given, policy.info)
    layouts = {role.section: getattr(settings, role.section) for role in roles}
    check_roles(roles, layouts, ranks)
    if step.sampling:
        step.sampling.sampler.check(policy, ranks)
    report_length_cap(settings, policy)

    limit = length_limit(settings, policy.info)
    rows, longest = _survey_rows(settings, given, step, limit)
    work = Workload.of(step, longest, survey(step.more_records)[1], limit)
    steps, per_epoch = _steps(settings, step, rows)
    manager = settings.exp_manager
    in_background = _saves_on_the_way(settings, steps, per_epoch)
    export_dtype = getattr(torch, manager.export_dtype) if manager.export_dtype else device.dtype
    saves = Saves(manager.create_checkpoint_callback, in_background, export_dtype)
    on_cpu = device.kind.type == "cpu"
    process = _own_memory() if on_cpu else 0
    estimator = Estimator(roles, step, work, device.kind, device.dtype, process, saves)
    stages, room = list(estimator.by_stage(layouts, ranks)), int(device.memory * USABLE)
    fits = all(stage.peak <= room for stage in stages)
    node_size = devices if on_cpu or nodes > 1 else max(devices, _GPUS_IN_A_NODE)
    model, remedies = settings.model, with_smaller_rollouts(Remedy({}, estimator))
    if not fits and model.peft.peft_scheme == "lora" and model.engine == "torch" and not model.quantization:
        quantized = _with_adapters(algorithm.roles(settings, given, policy.with_quantization("nf4"), None), settings)
        in_4_bits = Estimator(quantized, step, work, device.kind, device.dtype, process, saves)
        remedies += with_smaller_rollouts(Remedy({"model.quantization": "nf4"}, in_4_bits))
    suggestion = None if fits else suggest(remedies, layouts, nodes, devices, node_size, room)
    tokens = estimator.micro_batch_tokens(
        model, Split.of(model, ranks), model.global_batch_size, model.micro_batch_size
    )
    held = [(role.name, role.source.info, role.trained) for role in roles if role.is_saved]
    summary = [
        describe_rates(settings, algorithm.default_rates(settings, given)),
        describe_disk(settings, held, device.dtype, named_folder(manager, settings.section) or Path()),
    ]
    return Plan(
        settings,
        roles,
        step,
        device,
        nodes,
        devices,
        layouts,
        rows,
        steps,
        tokens,
        stages,
        fits,
        suggestion,
        _assumptions(settings, policy, roles, step, rows),
        summary,
    )


def _survey_rows(settings: RunSettings, given: Given, step: StepOutline, limit: int) -> tuple[int | None, Longest]:
    """The number of training rows, if any, and the longest. Every split is read, so that a broken file fails now."""
    splits = split_records(settings.model.data, given.rows)
    surveys = {split: survey(each.grouped(step.regroup)) for split, each in splits.items()}
    return surveys.get("train", (None, Longest.allowed(limit)))


def _assumptions(
    settings: RunSettings, policy: ModelSource, roles: list[Role], step: StepOutline, rows: int | None
) -> list[str]:
    notes = [*step.notes, *(role.assumption for role in roles if role.assumption)]
    if rows is None:
        limit = length_limit(settings, policy.info)
        notes.append(f"Without --train, rows are taken to reach the limit of {limit:,} tokens.")
    else:
        notes.append(f"Every row is taken to be usable, and text to have {BYTES_PER_TOKEN} bytes a token.")
    if any(role.trained and getattr(settings, role.section).peft.restore_from_path for role in roles):
        notes.append("The saved adapter is taken to have the shape that lora_tuning describes.")
    if policy.info.summary:
        notes.append(f"The model {policy.info.summary}. Its activations are a rough estimate.")
    if settings.model.peft.trains_new_tokens:
        notes.append("LoRA's count leaves out the few rows of template tokens that the base has not learnt.")
    return [*notes, "Not checked: whether the rows suit the algorithm, and any reward function or server."]


def _with_adapters(roles: list[Role], settings: RunSettings) -> list[Role]:
    """The roles with the adapters that `lora_tuning` describes. A saved adapter is ignored, to read no weights."""
    adapted: list[Role] = []
    for role in roles:
        source = adapted[0].source if role.kind == "snapshot" else role.source
        if role.trained:
            peft = getattr(settings, role.section).peft.model_copy(update={"restore_from_path": None})
            with torch.device("meta"):
                source = adapt(source, peft, 0, role.section)
        adapted.append(replace(role, source=source))
    return adapted


def _steps(settings: RunSettings, step: StepOutline, rows: int | None) -> tuple[int | None, int | None]:
    """The number of steps in the run and in one epoch. Each is None if it is unknown."""
    steps, epochs = settings.limits()
    if rows is None:
        return steps, None
    order = DataOrder(rows, step.rows, settings.loop.limit_train_batches, settings.model.data.drop_last, None)
    by_epochs = None if epochs is None else epochs * order.steps_per_epoch
    return min(limit for limit in (steps, by_epochs) if limit is not None), order.steps_per_epoch


def _saves_on_the_way(settings: RunSettings, steps: int | None, per_epoch: int | None) -> bool:
    loop, manager = settings.loop, settings.exp_manager
    interval = loop.val_check_interval if loop.save_interval is None else loop.save_interval
    if not (interval and manager.create_checkpoint_callback):
        return False
    every = interval * (per_epoch or 0) if isinstance(interval, float) else interval
    return manager.checkpoint_callback_params.async_save and (steps is None or every < steps)


def _own_memory() -> int:
    """This process's resident bytes. They stand for a rank's overhead: it has the same imports, and no model."""
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
