import attrs
import msgspec
import torch

from bulkhead.gpu.distributed.context import ParallelContext
from bulkhead.gpu.distributed.group import ALONE, Group
from bulkhead.gpu.layers.forward_batch import Model
from bulkhead.gpu.layers.kv_scales import KVScales
from bulkhead.gpu.layers.pooler import Pooler
from bulkhead.gpu.models.dflash.model import DFlashModel
from bulkhead.gpu.models.eagle3.model import Eagle3Model
from bulkhead.gpu.models.registry import config_classes, model_class, tower_class
from bulkhead.gpu.quantization.registry import quantize_layers
from bulkhead.kernels.bundle import Kernels
from bulkhead.messages.config import DeviceConfig


def build_model(
    config: DeviceConfig, kernels: Kernels, device: torch.device, group: Group = ALONE
) -> Model:
    """Builds this rank's share. Its parameters have no memory until `weights.bind`."""
    model = _define(config, kernels, device, group)
    if config.model.pooling and config.shard.last:
        model.pooling = Pooler(config.model.pooling, model.head)
    if config.executor.fp8_kv:
        # Latents are normed, so they need no scale.
        with_heads = [n for n, spec in config.model.attention.items() if not spec.heads.latent]
        if own := [layer for layer in with_heads if layer in config.shard.layers]:
            model.kv_scales = KVScales(own)
    return model


def _define(config: DeviceConfig, kernels: Kernels, device: torch.device, group: Group) -> Model:
    spec, dtype = config.model, getattr(torch, config.executor.dtype)
    quantized = bool(spec.quantization) or config.executor.fp8_weights
    ctx = ParallelContext(device, dtype, kernels, config.shard, group, spec.shard_grain, quantized)
    # These two are imported on demand, since transformers takes seconds to load.
    if spec.is_encoder:
        from bulkhead.gpu.models.encoder.model import EncoderModel

        return EncoderModel(spec, ctx)
    if spec.implementation == "transformers":
        from bulkhead.gpu.models.transformers_backend.model import TransformersModel

        quantize_layers(defined := TransformersModel(spec, ctx), config)
        return defined
    family = msgspec.convert(spec.config, config_classes()[spec.architecture])
    model = model_class(spec.architecture)(spec, family, ctx)
    quantize_layers(model, config)
    if spec.vision and config.shard.first_layer < spec.vision.fed_layers:
        model.vision = tower_class(spec.vision)(spec.vision, device, dtype, kernels)
    if (draft := config.draft) and draft.algorithm == "NEXTN":
        model.draft = model.make_mtp()
        quantize_layers(model.draft, config)
    elif draft:
        kind = Eagle3Model if draft.algorithm == "EAGLE3" else DFlashModel
        model.draft = kind(draft, model, attrs.evolve(ctx, shard_grain=draft.model.shard_grain))
    return model
