"""Sharing a LoRA model's frozen weights with the run's other models, such as its reference."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from nemo_aligner.engine.megatron.model import ParameterPlace
from nemo_aligner.models.decoder.weights import placeholder


@contextmanager
def without_memory() -> Iterator[None]:
    """Free each parameter that is created in the block. Megatron names the GPU, so it would ignore the meta device."""

    def free(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        parameter.data = placeholder(parameter.shape, parameter.dtype, parameter.device)

    with register_module_parameter_registration_hook(free):
        yield


def borrow(
    places: Mapping[nn.Parameter, ParameterPlace], offered: Mapping[nn.Parameter, ParameterPlace]
) -> set[nn.Parameter]:
    """Give each parameter the memory of an offered one with the same parts, or else its own. Returns the former."""
    by_parts = {place.parts: parameter for parameter, place in offered.items()}
    for parameter, place in places.items():
        lent = by_parts.get(place.parts)
        parameter.data = torch.zeros_like(parameter) if lent is None else lent.data
    return {parameter for parameter, place in places.items() if place.parts in by_parts}
