"""Copying tensors between the host and a device, without waiting for the device's queued work."""

from collections.abc import Callable

import torch


def to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


def to_host_later(values: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Queue a copy to the host. The function returned waits for that copy, but not for work that is queued later."""
    if not values.is_cuda:
        return lambda: values
    copy, copied = values.to("cpu", non_blocking=True), torch.cuda.current_stream(values.device).record_event()

    def wait() -> torch.Tensor:
        copied.synchronize()
        return copy

    return wait
