"""Keys and values of the sequences being decoded."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_aligner.models.decoder import Decoder
from nemo_aligner.models.forward_pass import Attend


class KVCache:
    """One slot per sequence. The live ones are the first slots, so a step reads the cache in place."""

    def __init__(self, model: Decoder) -> None:
        self._windows = {model.spec.windows.get(layer) for layer in model.layers}
        shape = (2, 0, len(model.mesh.tp.share(model.spec.kv_heads)), 0, model.spec.head_dim)
        self._layers = {
            layer: torch.zeros(shape, dtype=model.dtype, device=model.mesh.device) for layer in model.layers
        }
        self._slots = self._capacity = 0

    def reserve(self, slots: int, length: int, longest: int) -> None:
        """Grow by halves, so that memory follows the longest sequence so far and not the `longest` allowed."""
        growth = min(max(length * 3 // 2, 64), longest) - self._capacity if length > self._capacity else 0
        new_slots = max(slots - self._slots, 0)
        if growth or new_slots:
            self._slots, self._capacity = self._slots + new_slots, self._capacity + growth
            for layer, stored in self._layers.items():
                self._layers[layer] = F.pad(stored, (0, 0, 0, growth, 0, 0, 0, new_slots))

    def install(self, slot: int, prompt: dict[int, Tensor]) -> None:
        """`prompt` holds `[2, heads, length, head_dim]` for each layer."""
        for layer, stored in self._layers.items():
            stored[:, slot, :, : prompt[layer].shape[2]] = prompt[layer]

    def move(self, source: int, target: int, length: int) -> None:
        for stored in self._layers.values():
            stored[:, target, :, :length] = stored[:, source, :, :length]

    def attention(self, positions: Tensor, length: int) -> Attend:
        """For one new token in each of the first slots, at `positions`, which are all below `length`."""
        count, device = len(positions), positions.device
        slots = torch.arange(count, device=device)
        ages = (positions[:, None] - torch.arange(length, device=device))[:, None, None]
        visible = {window: (ages >= 0) & (ages < (window or length)) for window in self._windows}

        def attend(
            layer: int, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, window: int | None = None
        ) -> Tensor:
            keys, values = self._layers[layer][:, :count, :, :length]
            keys[slots, :, positions], values[slots, :, positions] = k, v
            # The query heads of a group stand in for query positions, so each group's keys are read once.
            grouped = q.unflatten(1, (k.shape[1], -1))
            return F.scaled_dot_product_attention(grouped, keys, values, attn_mask=visible[window]).flatten(1, 2)

        return attend
