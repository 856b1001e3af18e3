"""The base of the vision towers."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bulkhead.gpu.layers.parameter import unbound
from bulkhead.gpu.models.transformers_backend.definition import without_weights
from bulkhead.gpu.runner.staging import upload
from bulkhead.kernels.bundle import Kernels
from bulkhead.messages.model import VisionSpec

Pixels: TypeAlias = dict[str, Tensor]
"""What the image processor made of one image, on the host."""

ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN's is left out, because it builds a kernel for each new size of image."""


class Tower(nn.Module):
    """Every rank holds the whole tower. Its modules have the checkpoint's names."""

    def __init__(
        self, spec: VisionSpec, device: torch.device, dtype: torch.dtype, kernels: Kernels
    ) -> None:
        super().__init__()
        self.spec, self._device, self._dtype, self._kernels = spec, device, dtype, kernels
        with without_weights():
            self.build(spec.config)
        stored = self.state_dict().keys()
        for path, tensor in [*self.named_parameters(), *self.named_buffers()]:
            owner, _, name = path.rpartition(".")
            # A buffer that the checkpoint has is held like a weight. The others are constants.
            held = unbound(*tensor.shape) if path in stored else tensor.to(device)
            setattr(self.get_submodule(owner), name, held)
        self.eval()

    def build(self, config: dict[str, Any]) -> None:
        """Adds the modules, given the keys of config.json."""
        raise NotImplementedError

    def encode(self, pixels: Pixels) -> Tensor:
        raise NotImplementedError

    def blank(self, tokens: int) -> Pixels:
        """The pixels of an image that has at least so many tokens, for warming up."""
        raise NotImplementedError

    def forward(self, pixels: Pixels) -> Tensor:
        """Returns [tokens, 1 + DeepStack's layers, the text model's hidden size]."""
        with sdpa_kernel(ATTENTION_KERNELS):
            features = self.encode(pixels)
        return features.reshape(-1, 1 + self.spec.deepstack, features.shape[-1])

    def own_names(self, names: Iterable[str]) -> dict[str, str]:
        """Maps the tower's names to those among a checkpoint's that are its tensors."""
        return {name: name for name in names if name.startswith(self.spec.prefixes)}

    def upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return upload(tensor.numpy(), self._device).to(dtype or tensor.dtype)

    def pixel_values(self, pixels: Pixels) -> Tensor:
        return self.upload(pixels["pixel_values"], self._dtype)
