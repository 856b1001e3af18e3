from functools import partial

import pytest
import torch

from bulkhead.kernels.bundle import Kernels
from bulkhead.kernels.matrices import FP8, Format, Matrix, dequantize, pack_int4, pack_nvfp4
from bulkhead.kernels.triton_ops import linear, persistent_gemm
from bulkhead.kernels.triton_ops.layers import add_rms_norm
from bulkhead.kernels.triton_ops.linear import TILINGS, project
from bulkhead.kernels.triton_ops.persistent_gemm import FEWEST_TOKENS
from bulkhead.kernels.types import GELU, SILU
from tests.kernels.matrices import FOUR_BIT_KINDS, FP8_KINDS, random_matrix, replayed, warm_up
from tests.kernels.tables import assert_close

EXPANDED = max(TILINGS[Format.FP8]) + 1
BY_TORCH = {SILU: torch.nn.SiLU(), GELU: torch.nn.GELU("tanh")}
ACTIVATIONS = pytest.mark.parametrize("activation", BY_TORCH, ids=["silu", "gelu"])


def expected(hidden, matrix, activation=None):
    bias = None if matrix.bias is None else matrix.bias.float()
    exact = Matrix(dequantize(matrix, torch.float32)[:, : hidden.shape[1]], bias=bias)
    return Kernels().project(hidden.float(), exact, activation).to(hidden.dtype)


@pytest.mark.parametrize("kind", ["plain", *FP8_KINDS])
@pytest.mark.parametrize("tokens", [1, 3, EXPANDED])
def test_a_product(dtype, kind, tokens):
    """Neither side is a whole number of blocks, and the tokens are columns of a wider tensor."""
    matrix = random_matrix(kind, (136, 1104), dtype)
    hidden = torch.randn(tokens, 1200, dtype=dtype)[:, :1104]
    assert_close(project(hidden, matrix), expected(hidden, matrix))


@pytest.mark.parametrize("kind", ["plain", "fp8-blocks"])
@pytest.mark.parametrize(
    ("tokens", "inputs"), [(1, 4200), (3, 200), (3, 1104), (33, 200), (65, 40)]
)
@ACTIVATIONS
def test_a_gated_product_whose_halves_end_within_a_block(dtype, kind, tokens, inputs, activation):
    matrix = random_matrix(kind, (2 * 35, inputs), dtype)
    hidden = torch.randn(tokens, inputs, dtype=dtype)
    assert_close(project(hidden, matrix, activation), expected(hidden, matrix, activation))


@pytest.mark.parametrize("kind", ["plain", "fp8-rows"])
@pytest.mark.parametrize(("width", "inputs"), [(136, 72), (132, 72), (136, 76)])
def test_a_long_gated_product_is_fused_if_its_rows_are_aligned(
    device, kind, width, inputs, monkeypatch
):
    activation = GELU if kind == "plain" else SILU
    calls, fused = [], persistent_gemm.multiply
    monkeypatch.setattr(
        persistent_gemm, "multiply", lambda *args: calls.append(args) or fused(*args)
    )
    matrix = random_matrix(kind, (2 * width, inputs), torch.float16, biased=False)
    hidden = torch.randn(max(FEWEST_TOKENS, EXPANDED) + 2, inputs, dtype=torch.float16)
    assert_close(project(hidden, matrix, activation), expected(hidden, matrix, activation))
    assert len(calls) == (width % 8 == inputs % 8 == 0)


@pytest.mark.parametrize("tokens", [1, 2, FEWEST_TOKENS])
@ACTIVATIONS
def test_a_gate_far_from_zero_saturates_and_a_nan_stays_one(device, tokens, activation):
    gates = torch.tensor([-6e4, -100, -8, 0, 8, 100, 6e4, torch.nan], dtype=torch.float16)
    weight = torch.zeros(16, 8, dtype=torch.float16)
    weight[:8, 0], weight[8:, 0] = gates, 1
    actual = project(torch.ones(tokens, 8, dtype=torch.float16), Matrix(weight), activation)
    wanted = BY_TORCH[activation](gates.float()).half().expand_as(actual)
    torch.testing.assert_close(actual, wanted, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 2, EXPANDED])
def test_every_fp8_value_is_decoded_exactly(dtype, tokens):
    codes = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num(0.0)
    values = torch.zeros(256, 32)
    values[:, 0], values[:, 1] = codes, codes.flip(0)
    hidden = torch.eye(32, dtype=dtype)[torch.arange(tokens) % 2]
    actual = project(hidden, Matrix(values.to(FP8), torch.ones(256, 1), format=Format.FP8))
    assert torch.equal(actual.float(), values.T[torch.arange(tokens) % 2])


@pytest.mark.parametrize(
    ("kind", "tokens", "inputs", "activation"),
    [
        ("int4-32", 1, 1104, None),
        ("int4-64", 1, 208, GELU),
        ("int4-128", 1, 4208, SILU),
        ("int4-32", 3, 208, SILU),
        ("int4-128", 3, 1104, None),  # the last of two splits passes the last block
        ("int4-64", EXPANDED, 208, None),
        ("nvfp4", 1, 1104, GELU),
        ("nvfp4", EXPANDED, 208, None),
    ],
)
def test_a_4_bit_product_whose_last_group_is_short(dtype, kind, tokens, inputs, activation):
    outputs = 14 if tokens == 1 else 70  # the interpreter is slow to run the GEMV's many programs
    matrix = random_matrix(kind, (outputs, inputs), dtype)
    hidden = torch.randn(tokens, inputs + 16, dtype=dtype)[:, :inputs]
    assert_close(project(hidden, matrix, activation), expected(hidden, matrix, activation))


@pytest.mark.parametrize("tokens", [128, EXPANDED])
@pytest.mark.parametrize("form", [Format.INT4, Format.NVFP4])
def test_every_4_bit_value_is_decoded_exactly(dtype, form, tokens):
    """Each code meets each zero point or E4M3 scale, at each place in a block."""
    rows, columns = torch.arange(256)[:, None], torch.arange(128)
    codes = ((rows + columns) % 16).byte()
    if form is Format.INT4:
        zeros = (rows // 16 + columns[:4]) % 16
        packed = pack_int4(codes, (-2.0) ** (zeros % 5), zeros, 32)
    else:
        scales = ((rows + 16 * columns[:8]) % 127).byte().view(FP8)
        packed = pack_nvfp4(codes[:, ::2] + 16 * codes[:, 1::2], scales, torch.tensor(0.25))
    matrix, places = Matrix(*packed, format=form), (torch.arange(tokens) + 99) % 128
    actual = project(torch.eye(128, dtype=dtype)[places], matrix)
    assert torch.equal(actual.float(), dequantize(matrix, torch.float32).T[places])


def test_a_matrix_that_does_not_fit_is_refused_before_launch(device):
    values, hidden = torch.zeros(256, 256).to(FP8), torch.zeros(2, 256)
    with pytest.raises(ValueError, match="4 x 4 scales do not fit"):
        project(hidden, Matrix(values, torch.ones(4, 4), format=Format.FP8))
    with pytest.raises(ValueError, match="contiguous"):
        project(hidden, Matrix(values.T, torch.ones(2, 2), format=Format.FP8))
    with pytest.raises(ValueError, match="128 inputs"):
        project(hidden[:, :128], Matrix(values, torch.ones(2, 2), format=Format.FP8))
    packed = random_matrix("int4-32", (16, 256), torch.float32)
    with pytest.raises(ValueError, match="256 inputs"):
        project(hidden, Matrix(packed.values, packed.scales[:1], format=Format.INT4))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "fp8-rows", "fp8-blocks", *FOUR_BIT_KINDS])
@pytest.mark.parametrize(
    ("shape", "activation"),
    [((4096, 12288), None), ((576, 7168), None), ((2048, 10944), None), ((21888, 2048), GELU)],
)
def test_products_at_real_sizes_in_a_graph(kind, shape, activation, monkeypatch):
    torch.manual_seed(0)
    with torch.device("cuda"):
        matrix = random_matrix(kind, shape, torch.bfloat16, biased=not activation)
        layer = partial(project, matrix=matrix, activation=activation)
        warm_up(layer, linear.size_classes(matrix.format), shape[1], monkeypatch)
        for tokens in (1, 17, *TILINGS[matrix.format], 1100, 8192):
            first, later = torch.randn(2, tokens, shape[1], dtype=torch.bfloat16)
            assert_close(replayed(layer, first, later), expected(later, matrix, activation))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 128])
def test_kernels_that_overlap_give_the_bits_of_kernels_that_take_turns(tokens):
    torch.manual_seed(0)
    with torch.device("cuda"):
        shapes = (6144, 1024), (1024, 3072)
        up, down = (random_matrix("plain", shape, torch.bfloat16) for shape in shapes)
        scale = torch.ones(1024, dtype=torch.bfloat16)

        def layers(update, then=lambda: None):
            residual = torch.zeros_like(update)
            steps = (
                partial(add_rms_norm, residual=residual, weight=scale, eps=1e-6),
                partial(project, matrix=up, activation=SILU),
                partial(project, matrix=down),
            )
            for step in steps * 50:
                update = step(update)
                then()
            return update

        first, later = torch.randn(2, tokens, 1024, dtype=torch.bfloat16)
        in_turns = layers(later, torch.cuda.synchronize)
        assert torch.equal(replayed(layers, first, later), in_turns)
