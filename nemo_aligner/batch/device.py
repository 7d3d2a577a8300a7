"""From the host to a device."""

import torch


def to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without waiting for the device's queue to empty."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)
