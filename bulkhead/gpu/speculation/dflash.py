"""DFlash: a few layers that fill in a whole block of masked tokens at once.

The draft never reads the context's tokens. Its keys and values for them are projected from the
target's residual stream, so they depend on what the target's own do, and share their slots.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from bulkhead.gpu.attention import make_draft_backend
from bulkhead.gpu.batch import Batch, Model
from bulkhead.gpu.layers import AddNorm, Scale
from bulkhead.gpu.linear import Linear
from bulkhead.gpu.mlp import MLP
from bulkhead.gpu.models.decoder import Decoder, Layer
from bulkhead.gpu.models.llama import Attention
from bulkhead.gpu.pool import LayerKV
from bulkhead.gpu.rank import Rank
from bulkhead.gpu.rope import Rope
from bulkhead.gpu.rows import HostBatch, Rows
from bulkhead.gpu.speculation.drafter import Propose
from bulkhead.kernels.bundle import Kernels
from bulkhead.kernels.tables import Sequences
from bulkhead.messages.config import DeviceConfig
from bulkhead.messages.model import DraftSpec


class DraftModel(nn.Module):
    """Qwen3's layers without an embedding or a head. The pool numbers them from `first_layer`."""

    def __init__(
        self, draft: DraftSpec, first_layer: int, rank: Rank, device: torch.device
    ) -> None:
        super().__init__()
        spec = draft.model
        self.spec, self.rank, self.rope = spec, rank, Rope(spec, device)
        self._attentions = [Attention(spec, rank, first_layer + n) for n in range(spec.layers)]
        self.layers = nn.ModuleList(
            Layer(spec, rank, attention, MLP(spec, rank, spec.mlp_width))
            for attention in self._attentions
        )
        self.norm = AddNorm(spec, rank)
        self.fc = Linear(rank.inner(spec, len(draft.target_layers) * spec.width), spec.width, rank)
        self.hidden_norm = Scale(spec.width)
        # A second copy of every layer's key and value matrices, so that one product serves all.
        kv_width = rank.kv_heads(spec) * spec.head_dim
        names = (f"layers.{n}.self_attn.{x}_proj" for n in range(spec.layers) for x in "kv")
        parts = dict.fromkeys(names, kv_width)
        self.context_proj = Linear(spec.width, parts, rank, bias=spec.qkv_bias)

    def forward(self, embedded: Tensor, batch: Batch) -> Tensor:  # [tokens, width]
        update, residual, angles = embedded, torch.zeros_like(embedded), self.rope(batch.positions)
        for layer in self.layers:
            update = layer(update, residual, angles, batch)
        hidden: Tensor = self.norm(update, residual)
        return hidden

    def inject(self, features: Tensor, batch: Batch) -> None:
        """Stores the KV of tokens that the target has read. [tokens, its layers read * width]"""
        kernels, eps = self.rank.kernels, self.spec.norm_eps
        fused = self.rank.group.add_up(self.fc(features[:, self.fc.columns.span].contiguous()))
        context = kernels.add_rms_norm(fused, None, self.hidden_norm.weight, eps)
        by_layer = self.context_proj(context).chunk(self.spec.layers, dim=1)
        angles = self.rope(batch.positions)
        for attention, heads in zip(self._attentions, by_layer, strict=True):
            kv = batch.kv(attention.layer)
            (keys, values), norms = kv.planes, (attention.q_norm.weight, attention.k_norm.weight)
            kernels.rotate_and_store(heads, angles, kv.slots, keys, values, norms, eps)


class DFlashDrafter:
    """A block's own KV lasts only until `observe` overwrites it, later in the same step."""

    def __init__(self, config: DeviceConfig, model: Model, kernels: Kernels, rows: Rows) -> None:
        assert config.draft
        assert isinstance(model, Decoder)
        assert isinstance(model.draft, DraftModel)
        self.taps, self._mask_token = config.draft.target_layers, config.draft.mask_token
        self._target, self._draft = model, model.draft
        self._backend = make_draft_backend(config, rows)

    def plan(self, blocks: HostBatch, sequences: Sequences) -> Propose:
        attend = self._backend.plan(blocks, sequences)

        def propose(token_ids: Tensor, positions: Tensor, kv: Callable[[int], LayerKV]) -> Tensor:
            masked, firsts = torch.full_like(token_ids, self._mask_token), sequences.offsets[:-1]
            masked[firsts] = token_ids[firsts]
            batch = Batch(masked, positions, kv, attend)
            hidden = self._draft(self._target.embed_tokens(masked), batch)
            # Each line stands for the token at its own position, not for the next.
            return self._target.head(hidden).argmax(dim=1).to(token_ids.dtype)

        return propose

    def observe(self, batch: Batch) -> None:
        features = cast(list[Tensor], [batch.features[layer] for layer in self.taps])
        self._draft.inject(torch.cat(features, dim=1), batch)
