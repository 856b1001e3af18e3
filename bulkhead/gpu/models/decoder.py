"""What all families share: a residual stream, to which attention and an MLP add in turn."""

import torch
from torch import Tensor, nn

from bulkhead.gpu.batch import Batch, Model
from bulkhead.gpu.layers import AddNorm, Embedding, Weight
from bulkhead.gpu.linear import Linear
from bulkhead.gpu.rope import Rope
from bulkhead.kernels.bundle import Kernels
from bulkhead.messages.model import ModelSpec


class GroupedAttention(nn.Module):
    """The projections of attention whose query heads share key and value heads."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, layer: int) -> None:
        super().__init__()
        self.spec, self.kernels, self.layer = spec, kernels, layer
        query_width, kv_width = spec.query_heads * spec.head_dim, spec.kv_heads * spec.head_dim
        parts = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        self.qkv_proj = Linear(spec.width, parts, kernels, bias=spec.qkv_bias)
        self.o_proj = Linear(query_width, spec.width, kernels, bias=spec.output_bias)


class Layer(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels,
        attention: nn.Module,
        mlp: nn.Module,
        mlp_name: str = "mlp",
    ) -> None:
        super().__init__()
        self.input_layernorm = AddNorm(spec, kernels)
        self.self_attn = attention
        self.post_attention_layernorm = AddNorm(spec, kernels)
        self.add_module(mlp_name, mlp)
        self._blocks = tuple(self.children())

    def forward(self, update: Tensor, residual: Tensor, places: object, batch: Batch) -> Tensor:
        """Each block's output is added to `residual` by the norm that follows it."""
        first_norm, attention, second_norm, mlp = self._blocks
        update = attention(first_norm(update, residual), places, batch)
        return mlp(second_norm(update, residual))


class Decoder(Model):
    def __init__(self, spec: ModelSpec, kernels: Kernels, device: torch.device) -> None:
        super().__init__()
        self.spec, self.kernels, self.rope = spec, kernels, Rope(spec, device)
        self.embed_tokens = Embedding(spec.vocab_size, spec.width)
        self.layers = nn.ModuleList(self.make_layer(spec, kernels, n) for n in range(spec.layers))
        self.norm = AddNorm(spec, kernels)
        self.lm_head = None if spec.tied_head else Weight(spec.vocab_size, spec.width)

    def make_layer(self, spec: ModelSpec, kernels: Kernels, index: int) -> Layer:
        raise NotImplementedError

    def encode_positions(self, positions: Tensor) -> object:
        """What every layer's attention is told of them."""
        return self.rope(positions)

    def forward(self, batch: Batch) -> Tensor:
        places = self.encode_positions(batch.positions)
        update = self.embed_tokens(batch.token_ids)  # [tokens, width]
        residual = torch.zeros_like(update)
        for index, layer in enumerate(self.layers):
            update = layer(update, residual, places, batch)
            if index in batch.features:
                batch.features[index] = update + residual
        return self.norm(update, residual)

    def head(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, (self.lm_head or self.embed_tokens).weight)
