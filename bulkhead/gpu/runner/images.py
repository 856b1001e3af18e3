"""Turns the images of a step's prompts into what the model reads: features and rope positions.

A step that computes a placeholder token runs eagerly, after the tower. Every other step, a decode
after an image included, keeps its graph. All ranks see the same admissions, so they choose alike.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from bulkhead.gpu.layers.forward_batch import ImageFeatures
from bulkhead.gpu.runner.checks import ImageSpan, Ints, require
from bulkhead.gpu.runner.staging import upload
from bulkhead.messages.config import DeviceConfig
from bulkhead.messages.images import Image

if TYPE_CHECKING:
    from bulkhead.gpu.models.vision.tower import Tower

log = logging.getLogger(__name__)

CACHED_TOKENS = 16384
"""How many tokens of whole images the feature cache holds, unless one image may have more."""

CACHED_ENDS = 256


class RopeShifts:
    """M-RoPE, as what to add to each token's index for each frequency. Graphs read `buffer`."""

    def __init__(self, config: DeviceConfig, sections: Sequence[int], frequencies: Tensor) -> None:
        index = np.arange(len(frequencies))
        axes = np.where(index < 3 * np.array(sections)[index % 3], index % 3, 0)
        self._axes = upload(axes, frequencies.device)
        shape = config.limits.step_tokens, len(index)
        self.buffer = frequencies.new_zeros(shape, dtype=torch.int32)
        self._written = np.zeros((shape[0], 3), np.int64)
        self._is_zero = True

    def clear(self) -> None:
        if not self._is_zero:
            self.write(np.zeros_like(self._written))
            self._is_zero = True

    def write(self, shifts: Ints) -> None:
        """Uploads nothing if the buffer has these values, as it does in most decode steps."""
        written = self._written[: len(shifts)]
        if (written != shifts).any():
            written[:], self._is_zero = shifts, False
            self.buffer[: len(shifts)] = upload(shifts, self.buffer.device)[:, self._axes]


class FeatureCache:
    """Runs the tower, and keeps its latest results for an image's next chunk or next prompt.

    A prefix hit ends on a page boundary, so it often leaves an image's last few tokens to compute.
    Their features are kept for much longer than the rest.
    """

    def __init__(self, config: DeviceConfig, tower: "Tower") -> None:
        spec, self._tower, self._page_size = tower.spec, tower, config.limits.page_size
        self._capacity = max(CACHED_TOKENS, spec.max_tokens)
        self._largest = min(spec.max_tokens, config.limits.context_length)
        self._step_tokens = config.limits.step_tokens
        self._shape = 1 + spec.deepstack, config.model.hidden_size
        self._weight = next(tower.parameters())
        self._whole: OrderedDict[str, Tensor] = OrderedDict()
        self._ends: OrderedDict[str, Tensor] = OrderedDict()
        """Both are by path, which differs between tenants, and least recently used first."""

    def gather(self, spans: Sequence[ImageSpan]) -> ImageFeatures:
        tokens = np.concatenate([span.first_token + np.arange(span.length) for span in spans])
        features = self._weight.new_empty(len(tokens), *self._shape)
        for span, part in zip(spans, features.split([span.length for span in spans]), strict=True):
            part.copy_(self._from(span.image, span.first_row)[: span.length])
        return ImageFeatures(upload(tokens, features.device), features)

    def keep(self, image: Image, features: Tensor) -> None:
        self._whole[image.path] = features
        while sum(map(len, self._whole.values())) > self._capacity:
            path, oldest = self._whole.popitem(last=False)
            self._ends[path] = oldest[-self._page_size :].clone()
        while len(self._ends) > CACHED_ENDS:
            self._ends.popitem(last=False)

    def clear(self) -> None:
        self._whole.clear()
        self._ends.clear()

    def encode_blank(self, tokens: int) -> Tensor:
        features: Tensor = self._tower(self._tower.blank(tokens))
        return features

    def reach_peak(self) -> Tensor:
        """Encodes the largest image beside a full cache, and returns what stands for the cache."""
        tokens = self._capacity + CACHED_ENDS * self._page_size + self._step_tokens
        full = self._weight.new_empty(tokens, *self._shape)
        self.encode_blank(self._largest)
        return full

    def _from(self, image: Image, row: int) -> Tensor:
        """The image's features, from this row on."""
        wanted = image.tokens - row
        for cache in self._whole, self._ends:
            if image.path in cache and len(cache[image.path]) >= wanted:
                cache.move_to_end(image.path)
                return cache[image.path][-wanted:]
        try:
            pixels = load_file(image.path)
        except FileNotFoundError:
            # Its request was cancelled long ago. The scheduler caches nothing that is not finite.
            log.warning("the pixels of an image are gone, so its request fails")
            return self._weight.new_full((wanted, *self._shape), math.nan)
        encoded: Tensor = self._tower(pixels)
        require(encoded.shape == (image.tokens, *self._shape), "an image does not fit its tokens")
        self.keep(image, encoded)
        return encoded[row:]
