"""Plans the copies from a checkpoint's layout to ours, and so checks it before anything is read."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from torch import Tensor, nn

from bulkhead.gpu.checkpoint import FLOAT_TYPES, Checkpoint, Shape
from bulkhead.gpu.layers import Weight
from bulkhead.gpu.linear import Part, Projection
from bulkhead.kernels.matrices import (
    BLOCK,
    RUN,
    Format,
    Matrix,
    blocks_in,
    dequantize,
    pack_mxfp4,
    quantize_fp8,
)

Copy: TypeAlias = Callable[[], int]
"""Returns how many bytes it filled."""

ROWS_AT_ONCE = 1024
"""Converted together, which bounds the scratch memory."""

# How the families that store all of a layer's experts in one tensor arrange them.
_INPUTS_FIRST = ("GptOss", "Llama4")
_INTERLEAVED = ("GptOss",)


def plan(model: nn.Module, checkpoint: Checkpoint) -> list[Copy]:
    copies = [
        copy for path, module in model.named_modules() for copy in _module(checkpoint, path, module)
    ]
    checkpoint.check_names()
    return copies


def _module(checkpoint: Checkpoint, path: str, module: nn.Module) -> Iterator[Copy]:
    if not isinstance(module, Projection):
        for name, parameter in module.named_parameters(path, recurse=False):
            if isinstance(module, Weight) and parameter.dim() == 2:
                yield _matrix(checkpoint, path, Matrix(parameter))
            else:
                yield _vector(checkpoint, name, parameter)
    elif module.experts and all(f"{p.name}.weight" not in checkpoint for p in module.parts(path)):
        yield from _stack(checkpoint, path, module)
    else:
        for part in module.parts(path):
            target = module.view(part)
            yield _matrix(checkpoint, part.name, target)
            if target.bias is not None:
                yield _vector(checkpoint, f"{part.name}.bias", target.bias)


def _vector(checkpoint: Checkpoint, name: str, target: Tensor) -> Copy:
    checkpoint.expect(name, target.shape)
    return lambda: target.copy_(checkpoint.read(name)).nbytes


def _matrix(checkpoint: Checkpoint, path: str, target: Matrix) -> Copy:
    name, (outputs, inputs) = f"{path}.weight", target.values.shape
    declared_fp8 = target.format is Format.FP8 and checkpoint.spec.quantization is not None
    if not (declared_fp8 or checkpoint.is_fp8(name)):
        checkpoint.expect(name, (outputs, inputs))
        return lambda: _fill(target, Matrix(checkpoint.read(name)))

    # Both multiply, despite the name.
    scale = f"{name}_scale_inv" if f"{name}_scale_inv" in checkpoint else f"{name}_scale"
    checkpoint.expect(name, (outputs, inputs), types=["F8_E4M3"])
    checkpoint.expect(scale, *_scale_shapes(target), types=[*FLOAT_TYPES, "F8_E8M0"])

    def copy() -> int:
        scales = checkpoint.read(scale).float()
        scales = scales if scales.dim() == 2 else scales.view(-1, 1)
        if len(scales) not in (1, outputs):
            scales = scales.repeat_interleave(BLOCK, 0)[:outputs]
        return _fill(target, Matrix(checkpoint.read(name), scales.expand(outputs, -1)))

    return copy


def _scale_shapes(target: Matrix) -> list[Shape]:
    """Those that the target can take without a loss."""
    outputs, inputs = target.values.shape
    blocks = blocks_in(outputs), blocks_in(inputs)
    down, across = (outputs, blocks[1]) if target.scales is None else target.scales.shape
    by_block: list[Shape] = [blocks] if across == blocks[1] else []
    by_row: list[Shape] = [(outputs, 1), (outputs,)] if down == outputs else []
    return [*by_block, *by_row, (), (1,), (1, 1)]


def _stack(checkpoint: Checkpoint, path: str, module: Projection) -> Iterator[Copy]:
    architecture, experts = checkpoint.spec.architecture, module.experts
    outputs, inputs = module.outputs, module.inputs
    packed, inputs_first = (
        module.matrix.format is Format.MXFP4,
        architecture.startswith(_INPUTS_FIRST),
    )
    if packed:
        runs = experts, outputs, inputs // RUN
        checkpoint.expect(f"{path}_blocks", (*runs, RUN // 2), types=["U8"])
        checkpoint.expect(f"{path}_scales", runs, types=["U8"])
    else:
        checkpoint.expect(
            path, (experts, *((inputs, outputs) if inputs_first else (outputs, inputs)))
        )
    if module.bias is not None:
        checkpoint.expect(f"{path}_bias", (experts, outputs))

    def copy(part: Part) -> int:
        target, rows = module.view(part), part.rows
        if architecture.startswith(_INTERLEAVED):
            rows = slice(part.index, None, len(module.cuts))

        def read(suffix: str, transposed: bool = False) -> Tensor:
            stored, device = checkpoint.read(path + suffix, part.expert), target.values.device
            return stored[:, rows].to(device).T if transposed else stored[rows].to(device)

        if target.bias is not None:
            target.bias.copy_(read("_bias"))
        if not packed:
            return _fill(target, Matrix(read("", inputs_first)))
        assert target.scales is not None
        values, scales = pack_mxfp4(read("_blocks"), read("_scales"))
        target.scales.copy_(scales)
        return target.values.copy_(values).nbytes

    return (partial(copy, part) for part in module.parts(path))


def _fill(target: Matrix, stored: Matrix) -> int:
    """Each is plain or FP8. Stored scales have been spread out to one line for each row."""
    if target.format is stored.format:
        target.values.copy_(stored.values)
        if target.scales is not None and stored.scales is not None:
            by_row = len(target.scales) == target.outputs
            target.scales.copy_(stored.scales if by_row else stored.scales[::BLOCK])
        return target.values.nbytes
    for start in range(0, target.outputs, ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        values = stored.values[rows].to(target.values.device)
        if target.scales is not None:
            target.values[rows], target.scales[rows] = quantize_fp8(values)
        elif stored.scales is not None:
            scales = stored.scales[rows].to(values.device)
            target.values[rows] = dequantize(Matrix(values, scales), target.values.dtype)
    return target.values.nbytes
