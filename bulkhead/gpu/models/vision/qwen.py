"""The tower of Qwen3-VL. That of Qwen3.5 is the same, without DeepStack."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import vision_utils
from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

from bulkhead.gpu.models.vision.tower import Pixels, Tower
from bulkhead.gpu.runner.checks import require
from bulkhead.kernels.bundle import Kernels


class PatchProjection(nn.Module):
    """A convolution with one output for each patch is a matrix product, which is much faster."""

    def __init__(self, convolution: nn.Module) -> None:
        super().__init__()
        self.proj: Any = convolution

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class FusedRopeAttention(nn.Module):
    """Attention over one image, with rope in one kernel.

    transformers' rope takes 14 launches in float32, which is a quarter of the tower's time.
    """

    def __init__(self, attention: Any, kernels: Kernels) -> None:
        super().__init__()
        self.qkv, self.proj = attention.qkv, attention.proj
        self._heads, self._kernels = attention.num_heads, kernels

    def forward(
        self, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: object
    ) -> Tensor:
        q, k, v = self.qkv(hidden).chunk(3, dim=1)
        # transformers repeats each angle for the second half of a head.
        angles = torch.cat([each.chunk(2, dim=1)[0] for each in position_embeddings], dim=1)
        keys, values = hidden.new_empty(2, *hidden.shape).unflatten(2, (self._heads, -1))
        slots = torch.arange(len(hidden), device=hidden.device)
        queries = self._kernels.rotate_and_store(
            q, k, v, angles.float(), slots, keys, values, norms=None, eps=0.0
        )
        q, k, v = (each.transpose(0, 1)[None] for each in (queries, keys, values))
        attended = F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)
        out: Tensor = self.proj(attended.flatten(1))
        return out


class VisionTower(Tower):
    def build(self, config: dict[str, Any]) -> None:
        keys = {key: value for key, value in config["vision_config"].items() if key != "model_type"}
        if not self.spec.deepstack:
            keys["deepstack_visual_indexes"] = []
        visual: Any = Qwen3VLVisionModel(Qwen3VLVisionConfig(**keys))
        visual.patch_embed = PatchProjection(visual.patch_embed.proj)
        for block in visual.blocks:
            block.attn = FusedRopeAttention(block.attn, self._kernels)
        self.visual = visual

    def encode(self, pixels: Pixels) -> Tensor:
        """What depends on the grid is computed on the host, or each layer would wait to read it."""
        visual, grid = self.visual, pixels["image_grid_thw"]
        require(int(grid.prod()) == len(pixels["pixel_values"]), "an image's grid is not its size")
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            visual.num_grid_per_side,
            mode=visual.interpolation_mode,
            align_corners=visual.interpolation_align_corners,
            spatial_merge_size=visual.spatial_merge_size,
        )
        positions = vision_utils.get_vision_position_ids(grid, visual.spatial_merge_size)
        output = visual(
            self.pixel_values(pixels),
            grid,
            interp_indices=self.upload(indices),
            interp_weights=self.upload(weights),
            position_ids=self.upload(positions),
        )
        return torch.stack([output.pooler_output, *output.deepstack_features], dim=1)

    def pixel_values(self, pixels: Pixels) -> Tensor:
        """Looks up each byte in its channel's `levels`, and repeats each patch in time."""
        levels, patches = pixels["levels"], pixels["pixel_values"]
        require((levels.shape, patches.dtype) == ((3, 256), torch.uint8), "pixels are not bytes")
        channels = torch.arange(3, device=self._device).view(3, 1, 1)
        indices = self.upload(patches, torch.int64).view(len(patches), 3, 1, -1)
        frame = self.upload(levels, self._dtype)[channels, indices]
        return frame.expand(-1, -1, self.visual.config.temporal_patch_size, -1).flatten(1)

    def blank(self, tokens: int) -> Pixels:
        merge, width = self.visual.spatial_merge_size, 3 * self.visual.patch_size**2
        return {
            "pixel_values": torch.zeros(tokens * merge**2, width, dtype=torch.uint8),
            "levels": torch.zeros(3, 256),
            "image_grid_thw": torch.tensor([[1, merge, tokens * merge]]),
        }
