"""Weights in float8_e4m3fn, with a scale for each row or for each block of 128 x 128.

A checkpoint's `input_scale` is not used: each token gets scales of its own, which never clip it.
"""

from typing import TYPE_CHECKING

import attrs
import torch
from torch import Tensor, nn

from bulkhead.gpu.layers.parameter import fill_normal, unbound
from bulkhead.gpu.loader.checkpoint import FLOAT_TYPES, Shape, StoredMatrix
from bulkhead.gpu.quantization.base import ROWS_AT_ONCE, Copy, QuantMethod
from bulkhead.kernels.activations import WEIGHT_ONLY_PAIRS, WEIGHT_ONLY_TOKENS
from bulkhead.kernels.matrices import (
    BLOCK,
    FP8,
    Format,
    Matrix,
    blocks_in,
    dequantize,
    quantize_fp8,
)
from bulkhead.messages.config import Fp8ActivationsMode

if TYPE_CHECKING:
    from bulkhead.gpu.layers.linear import Projection


@attrs.frozen
class Fp8Method(QuantMethod):
    format = Format.FP8
    bytes_per_value = 1

    blocks: bool
    activations: Fp8ActivationsMode = "never"

    def accepts(self, layer: "Projection") -> bool:
        """The kernels need a rank's columns to start on a block."""
        return not (self.blocks and layer.columns.start % BLOCK)

    def create_weights(self, layer: "Projection") -> dict[str, nn.Parameter]:
        """If a sibling starts within a block, every row gets its own copy of its block's scales."""
        siblings = [rows for _, rows in layer.siblings]
        edges = [*(rows.start for rows in siblings), *map(len, siblings[:-1])]
        aligned = self.blocks and not any(edge % BLOCK for edge in edges)
        down = blocks_in(layer.outputs) if aligned else layer.outputs
        across = blocks_in(layer.inputs) if self.blocks else 1
        return {
            "weight": unbound(*layer.stack_shape, layer.outputs, layer.inputs, dtype=FP8),
            "scales": unbound(*layer.stack_shape, down, across, dtype=torch.float32),
        }

    def input_group(self, matrix: Matrix, tokens: float) -> int:
        few = WEIGHT_ONLY_PAIRS if matrix.values.dim() == 3 else WEIGHT_ONLY_TOKENS
        rounds = {"never": False, "where-faster": tokens > few, "always": True}[self.activations]
        return matrix.block[1] if rounds else 0

    def warmup_tokens(self) -> set[int]:
        from bulkhead.kernels.triton_ops import w8a8  # Triton may not be installed

        if self.activations == "never":
            return super().warmup_tokens()
        few = {tokens for tokens in super().warmup_tokens() if tokens <= WEIGHT_ONLY_TOKENS}
        return few | {WEIGHT_ONLY_TOKENS + 1} | w8a8.size_classes()

    def select_rows(self, matrix: Matrix, rows: slice) -> Matrix:
        assert matrix.scales is not None
        view = super().select_rows(matrix, rows)
        if len(matrix.scales) == matrix.outputs:
            return view
        return attrs.evolve(view, scales=matrix.scales[rows.start // BLOCK : blocks_in(rows.stop)])

    def load(self, stored: StoredMatrix, target: Matrix) -> Copy:
        assert target.scales is not None
        values, scales, columns = target.values, target.scales, stored.columns.span
        declared = stored.checkpoint.spec.quantization and not stored.stacked
        if not (declared or is_stored_as_fp8(stored)):
            return _load_quantizing(stored, values, scales)
        scale_name = _expect(stored, (len(scales), scales.shape[1]))

        def copy() -> int:
            by_row = _read_scales(stored, scale_name)
            scales.copy_(by_row if len(scales) == target.outputs else by_row[::BLOCK])
            return values.copy_(stored.read("", columns)).nbytes

        return copy

    def fill_dummy(self, layer: "Projection", path: str, std: float) -> None:
        for part in layer.parts(path):
            fill_normal(part.name, layer.view(part).values, (part.stored_rows, layer.columns), 1.0)
        layer.get_parameter("scales").fill_(std)


def is_stored_as_fp8(stored: StoredMatrix) -> bool:
    return not stored.stacked and stored.checkpoint.dtype_of(stored.name) == "F8_E4M3"


def load_dequantized(stored: StoredMatrix, target: Tensor) -> Copy:
    """Plans the copy of a stored FP8 matrix to an unquantised one."""
    columns = stored.columns
    scale_name = _expect(stored, (len(target), _blocks_touched(stored)))

    def copy() -> int:
        scales = _read_scales(stored, scale_name)
        before = columns.start % BLOCK if scales.shape[1] > 1 else 0  # from the start of a block
        values = stored.read("", slice(columns.start - before, columns.stop))
        for start in range(0, len(target), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            run = values[rows].to(target.device), scales[rows].to(target.device)
            target[rows] = dequantize(Matrix(*run, format=Format.FP8), target.dtype)[:, before:]
        return target.nbytes

    return copy


def _load_quantizing(stored: StoredMatrix, values: Tensor, scales: Tensor) -> Copy:
    """Reads whole rows, so that a row's scale does not depend on how the ranks split it."""
    stored.expect_floats()

    def copy() -> int:
        floats = stored.read_floats(slice(None), values.device)
        for start in range(0, len(values), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            quantized, scales[rows] = quantize_fp8(floats[rows].to(values.device))
            values[rows] = quantized[:, stored.columns.span]
        return values.nbytes

    return copy


def _blocks_touched(stored: StoredMatrix) -> int:
    return blocks_in(stored.columns.stop) - stored.columns.start // BLOCK


def _expect(stored: StoredMatrix, held: tuple[int, int]) -> str:
    """Accepts the scales that fit, without a loss, in the shape `held`. Returns their name."""
    checkpoint, (outputs, inputs), (down, across) = stored.checkpoint, stored.shape, held
    name = f"{stored.name}_scale_inv"  # it multiplies, despite the name
    name = name if name in checkpoint else f"{stored.name}_scale"
    shapes: list[Shape] = []
    if across == _blocks_touched(stored):
        shapes.append((blocks_in(outputs), blocks_in(inputs)))
    if down == stored.rows.stop - stored.rows.start:
        shapes += [(outputs, 1), (outputs,)]
    checkpoint.expect(stored.name, stored.shape, types=["F8_E4M3"])
    checkpoint.expect(name, *shapes, (), (1,), (1, 1), types=[*FLOAT_TYPES, "F8_E8M0"])
    return name


def _read_scales(stored: StoredMatrix, name: str) -> Tensor:
    """Returns a line for each of this rank's rows, with one scale or one for each of its blocks."""
    scales, outputs, columns = stored.checkpoint.read(name).float(), stored.shape[0], stored.columns
    scales = scales if scales.dim() == 2 else scales.view(-1, 1)
    if len(scales) not in (1, outputs):
        scales = scales.repeat_interleave(BLOCK, 0)[:outputs]
    if scales.shape[1] > 1:
        scales = scales[:, columns.start // BLOCK : blocks_in(columns.stop)]
    return scales.expand(outputs, -1)[stored.rows]
