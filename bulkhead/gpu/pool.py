"""The KV pool: keys and values by slot, and beside them a checksum for each slot."""

from typing import Self

import attrs
import torch
from torch import Tensor

from bulkhead.messages.config import Limits, ModelSpec


@attrs.frozen
class PoolShape:
    model: ModelSpec
    limits: Limits
    dtype: torch.dtype

    @property
    def slot_bytes(self) -> int:
        model = self.model
        return 2 * model.layers * model.kv_heads * model.head_dim * self.dtype.itemsize + 4

    def slots_for(self, usable_tokens: int) -> int:
        """Whole pages, and the reserved one."""
        return (self.limits.pages_for(usable_tokens) + 1) * self.limits.page_size

    def bytes_for(self, usable_tokens: int) -> int:
        return self.slots_for(usable_tokens) * self.slot_bytes

    def tokens_in(self, size: int) -> int:
        return max(0, size // self.slot_bytes // self.limits.page_size - 1) * self.limits.page_size


@attrs.frozen
class KVPool:
    layers: list[tuple[Tensor, Tensor]]
    """Each layer's keys and values, [slots, KV heads, dim]."""
    words: Tensor
    """The same bytes as int32, [2 * layers, slots, words]."""
    checksums: Tensor

    @classmethod
    def over(cls, data: Tensor, shape: PoolShape) -> Self:
        """Lays a pool over raw bytes."""
        slots = len(data) // shape.slot_bytes
        planes = data[: -4 * slots].view(torch.int32).view(2 * shape.model.layers, slots, -1)
        return cls._of(planes, data[-4 * slots :].view(torch.int32), shape)

    @classmethod
    def scratch(cls, usable_tokens: int, shape: PoolShape, device: torch.device) -> Self:
        """A pool to warm up on. Its layers are all one small tensor."""
        model, slots = shape.model, shape.slots_for(usable_tokens)
        width = model.kv_heads * model.head_dim * shape.dtype.itemsize // 4
        plane = torch.zeros(slots, width, dtype=torch.int32, device=device)
        return cls._of(plane.expand(2 * model.layers, -1, -1), plane.new_zeros(slots), shape)

    @classmethod
    def _of(cls, words: Tensor, checksums: Tensor, shape: PoolShape) -> Self:
        heads = shape.model.kv_heads, shape.model.head_dim
        planes = [plane.view(shape.dtype).unflatten(1, heads) for plane in words]
        return cls(list(zip(planes[::2], planes[1::2], strict=True)), words, checksums)

    @property
    def slots(self) -> int:
        return len(self.checksums)
