import pytest
import torch
import torch.nn.functional as F

from bulkhead.kernels.bundle import Kernels
from bulkhead.kernels.reference import checksum as reference_checksum
from bulkhead.kernels.reference import layers as reference
from bulkhead.kernels.reference import rows as reference_rows
from bulkhead.kernels.triton_ops import checksum as fused_checksum
from bulkhead.kernels.triton_ops import layers as fused
from bulkhead.kernels.triton_ops import rows as fused_rows
from bulkhead.kernels.types import GELU
from tests.kernels.tables import assert_close, ints, make_step, split_qkv


@pytest.mark.parametrize("width", [576, 4096])
def test_add_rms_norm(dtype, width):
    update, residual = torch.randn(2, 3, width, dtype=dtype)
    weight, expected_residual = torch.randn(width, dtype=dtype), residual.clone()
    expected = reference.add_rms_norm(update, expected_residual, weight, 0.1)
    assert_close(fused.add_rms_norm(update, residual, weight, 0.1), expected)
    assert torch.equal(residual, expected_residual)


def test_a_plain_norm_of_some_columns(dtype):
    update, weight = torch.randn(3, 200, dtype=dtype)[:, 8:104], torch.randn(96, dtype=dtype)
    before, wide = update.clone(), update.float()
    expected = wide / (wide.square().mean(1, keepdim=True) + 0.1).sqrt() * weight
    for kernels in reference, fused:
        assert_close(kernels.add_rms_norm(update, None, weight, 0.1), expected)
    assert torch.equal(update, before)


def test_a_norm_takes_a_weight_in_float32(dtype):
    update, weight = torch.randn(3, 96, dtype=dtype), 1 + torch.randn(96) / 10
    for kernels in reference, fused:
        normed = kernels.add_rms_norm(update, None, weight, 0.1)
        assert normed.dtype == dtype
        assert_close(normed, unit(update) * weight)


@pytest.mark.parametrize("kernels", [reference, fused], ids=["reference", "fused"])
@pytest.mark.parametrize(("scaled", "again"), [(False, False), (False, True), (True, True)])
def test_norm_and_add(dtype, kernels, scaled, again):
    update, residual = torch.randn(3, 700, dtype=dtype)[:, :600], torch.randn(3, 600, dtype=dtype)
    (weight, next_weight), scale = torch.randn(2, 600, dtype=dtype), torch.tensor([0.25]).to(dtype)
    total = (residual + F.rms_norm(update.float(), (600,), weight.float(), 0.1)) / (1 + 3 * scaled)
    optional = scale if scaled else None, next_weight if again else None
    out = kernels.norm_and_add(update, residual, weight, *optional, 0.1)
    assert_close(residual, total.to(dtype))
    expected = F.rms_norm(total, (600,), next_weight.float(), 0.1) if again else total
    assert_close(out, expected.to(dtype))


@pytest.mark.parametrize("kernels", [reference, fused], ids=["reference", "fused"])
def test_a_gate(dtype, kernels):
    gate_up = torch.randn(3, 2 * 1536, dtype=dtype) * 3
    gate, up = gate_up.chunk(2, dim=1)
    assert_close(kernels.silu_mul(gate_up), (F.silu(gate.float()) * up).to(dtype))
    expected = F.gelu(gate.float(), approximate="tanh") * up
    assert_close(kernels.act_and_mul(gate.clone(), up, GELU), expected.to(dtype))


@pytest.mark.parametrize(("kv_heads", "dim"), [(3, 512), (9, 80), (0, 256)])
def test_normed_values_that_are_the_keys_or_none_at_all(dtype, kv_heads, dim):
    q, k = torch.randn(3, (3 + kv_heads) * dim, dtype=dtype).split([3 * dim, kv_heads * dim], 1)
    inputs = q, k, k, torch.randn(3, dim), (slots := torch.tensor([5, 0, 2]))
    norms = tuple(torch.randn(2, dim, dtype=dtype))
    pool, wanted = torch.zeros(2, 2, 7, kv_heads, dim, dtype=dtype)
    expected = reference.rotate_and_store(*inputs, *wanted, norms, 0.1, norm_values=True)
    assert_close(fused.rotate_and_store(*inputs, *pool, norms, 0.1, norm_values=True), expected)
    if kv_heads:
        assert_close(pool, wanted)
        values = F.rms_norm(k.float().unflatten(1, (kv_heads, dim)), (dim,), eps=0.1)
        assert_close(pool[1, slots], values.to(dtype))


@pytest.mark.parametrize("gates", [1536, 1])
def test_a_sigmoid_gate_for_each_value_or_each_token(dtype, gates):
    values, gate = torch.randn(3, 1536, dtype=dtype), torch.randn(3, 1600, dtype=dtype)[:, :gates]
    for kernels in reference, fused:
        assert_close(kernels.sigmoid_mul(values, gate), values / (1 + (-gate.float()).exp()))


@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "dim", "rotary", "normed"),
    [
        (9, 3, 64, 64, False),
        (32, 8, 128, 128, True),
        (10, 10, 80, 80, True),
        (16, 16, 72, 72, False),
        (16, 4, 256, 64, True),
        (3, 1, 80, 20, True),
    ],
)
def test_rotate_and_store(dtype, query_heads, kv_heads, dim, rotary, normed):
    qkv = torch.randn(3, (query_heads + 2 * kv_heads) * dim, dtype=dtype)
    inputs = *split_qkv(qkv, kv_heads * dim), torch.randn(3, rotary), torch.tensor([5, 0, 2])
    norms = tuple(torch.randn(2, dim, dtype=dtype)) if normed else None
    pool = torch.randn(2, 7, kv_heads, dim, dtype=dtype)
    expected_pool = pool.clone()
    expected = reference.rotate_and_store(*inputs, *expected_pool, norms, 0.1)
    assert_close(fused.rotate_and_store(*inputs, *pool, norms, 0.1), expected)
    assert_close(pool[0], expected_pool[0])
    assert torch.equal(pool[1], expected_pool[1])


@pytest.mark.parametrize("kernels", [reference, fused], ids=["reference", "fused"])
def test_keys_and_values_with_different_strides_are_stored_without_queries(dtype, kernels):
    qkv, rest = torch.randn(3, 7 * 64, dtype=dtype), (torch.randn(3, 64), torch.tensor([5, 0, 2]))
    norms = tuple(torch.randn(2, 64, dtype=dtype))
    pool, expected = torch.zeros(2, 2, 7, 2, 64, dtype=dtype)
    q, k, v = split_qkv(qkv, 2 * 64)
    reference.rotate_and_store(q, k, v, *rest, *expected, norms, 0.1)
    kernels.rotate_and_store(q[:, :0], k.clone(), v, *rest, *pool, norms, 0.1)
    assert_close(pool, expected)


def turned(heads, angles):
    """Rope on adjacent pairs is a product of complex numbers."""
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.complex(*angles[:, None].chunk(2, -1))).flatten(-2)


def unit(heads):
    return heads.float() / (heads.float().square().mean(-1, keepdim=True) + 0.1).sqrt()


@pytest.mark.parametrize("kernels", [reference, fused], ids=["reference", "fused"])
@pytest.mark.parametrize("rope", [True, False])
def test_both_kinds_of_llama_4_layer(dtype, kernels, rope):
    qkv, slots = torch.randn(3, 14, 96, dtype=dtype), torch.tensor([5, 0, 2])
    angles, scales = (torch.randn(3, 96), None) if rope else (None, torch.rand(3) + 1)
    pool = torch.zeros(2, 7, 2, 96, dtype=dtype)
    queries = kernels.rotate_and_store(
        *split_qkv(qkv.flatten(1), 2 * 96), angles, slots, *pool, None, 0.1,
        adjacent=True, norm_after=rope, query_scales=scales,
    )  # fmt: skip
    expected = unit(turned(qkv, angles)) if rope else qkv.float()
    assert_close(queries, expected[:, :10] * (1 if rope else scales[:, None, None]))
    assert_close(pool[0, slots], expected[:, 10:12])
    assert torch.equal(pool[1, slots], qkv[:, 12:])
    assert not pool[:, [1, 3, 4, 6]].any()


@pytest.mark.parametrize("kernels", [reference, fused], ids=["reference", "fused"])
@pytest.mark.parametrize(
    ("heads", "plain", "rotary", "rank"), [(16, 128, 64, 512), (3, 24, 12, 40), (0, 24, 12, 40)]
)
def test_store_latents(dtype, kernels, heads, plain, rotary, rank):
    projected = torch.randn(3, heads * (plain + rotary) + rank + rotary, dtype=dtype)
    queries, compressed = projected.tensor_split([-rank - rotary], dim=1)
    queries, slots = queries.unflatten(1, (heads, plain + rotary)), torch.tensor([5, 0, 2])
    angles, norm = torch.randn(3, rotary), torch.randn(rank, dtype=dtype)
    pool = torch.zeros(7, 1, rank + rotary, dtype=dtype)
    rotated = kernels.store_latents(queries, compressed, angles, slots, pool, norm, 0.1)
    assert torch.equal(rotated[..., :plain], queries[..., :plain])
    if heads:  # a draft only stores its latents
        assert_close(rotated[..., plain:], turned(queries[..., plain:], angles))
    assert_close(pool[slots, 0, :rank], unit(compressed[:, :rank]) * norm)
    assert_close(pool[slots, :, rank:], turned(compressed[:, None, rank:], angles))
    assert not pool[[1, 3, 4, 6]].any()


@pytest.mark.parametrize("kernels", [reference, fused], ids=["reference", "fused"])
def test_an_fp8_pool_saturates(dtype, kernels):
    given = torch.tensor([0.0, 0.21, -1.3, 99, 448, 470, -1e4, 6e4], dtype=dtype).repeat(4)
    nearest = torch.tensor([0.0, 0.203125, -1.25, 96, 448, 448, -448, 448]).repeat(4)
    slots, unturned = torch.tensor([1]), torch.tensor([[1.0, 0.0]]).repeat_interleave(16, 1)
    pool = torch.zeros(2, 2, 1, 32, dtype=torch.float8_e4m3fn)
    queries = kernels.rotate_and_store(*[given[None]] * 3, None, slots, *pool, None, 0.0)
    assert torch.equal(queries[0, 0], given)
    assert torch.equal(pool.float()[:, 1, 0], nearest.expand(2, -1))

    pool = torch.zeros(2, 1, 64, dtype=torch.float8_e4m3fn)
    compressed = torch.cat([torch.ones_like(given), given])[None]
    kernels.store_latents(given.repeat(1, 1, 2), compressed, unturned, slots, pool, given, 0.0)
    assert torch.equal(pool.float()[1, 0], nearest.repeat(2))


@pytest.mark.parametrize("kernels", [reference, fused], ids=["reference", "fused"])
def test_kv_scales_divide_what_is_stored_and_multiply_the_queries(dtype, kernels):
    stored = torch.tensor([0.0, 0.203125, -1.25, 96]).repeat(1, 8)
    q, k, v = (stored * factor for factor in (1, 64, 1 / 512))
    pool, scales = torch.zeros(2, 2, 1, 32, dtype=torch.float8_e4m3fn), torch.tensor([64, 1 / 512])
    queries = kernels.rotate_and_store(
        q.to(dtype), k.to(dtype), v.to(dtype), None, torch.tensor([1]), *pool, None, 0.0,
        query_scales=torch.tensor([0.5]), kv_scales=scales,
    )  # fmt: skip
    assert torch.equal(queries[:, 0].float(), q * 32)
    assert torch.equal(pool.float()[:, 1, 0], stored.expand(2, -1))


@pytest.mark.parametrize("page_size", [1, 7, 16])
def test_locate(device, page_size):
    tables, sequences, _ = make_step([0, 13, 32, 5], [1, 1, 300, 16], page_size)
    located = fused_rows.locate(tables, sequences)
    for actual, expected in zip(located, reference_rows.locate(tables, sequences), strict=True):
        assert torch.equal(actual, expected)
    row = sequences.rows[1]
    slot = tables.pages[row, 13 // page_size] * page_size + 13 % page_size
    assert [each[1] for each in located] == [tables.tokens[row, 13], 13, slot]


@pytest.mark.parametrize("span", [1, 4])
@pytest.mark.parametrize(("planes", "width"), [(0, 8), (3, 100), (2, 40_004)])
def test_only_the_written_slots_of_recurrent_state_get_checksums(device, planes, width, span):
    """A page has 4 tokens. The second row is in the reserved page, and the last token is absent."""
    words = torch.randint(-(2**31), 2**31, (planes, 24 // span, width)).int()
    slots = torch.tensor([6, 7, 2, 3, *[0] * 14, 20, 21, 22, 23, 11])
    tokens, positions = ints([*range(22), -1]), ints([*range(50, 73)])
    written = [at for at in (0, 1, 18, 19, 20, 21) if slots[at] % span == span - 1]
    expected, own = torch.zeros(24 // span, dtype=torch.int32), slots[written] // span
    expected[own] = reference_checksum.checksum(words, own, tokens[written], positions[written])
    for record in Kernels().record_checksums, fused_checksum.record_checksums:
        record(found := torch.zeros_like(expected), words, slots, tokens, positions, 4, span)
        assert torch.equal(found, expected)


@pytest.mark.parametrize(("planes", "width"), [(60, 96), (10, 512), (27, 144)])
def test_checksum(device, planes, width):
    words = torch.randint(-(2**31), 2**31, (planes, 6, width)).int()
    inputs = words, torch.tensor([4, 0, 5]), ints([7, 8, 9]), ints([0, 100, 2**20])
    assert torch.equal(fused_checksum.checksum(*inputs), reference_checksum.checksum(*inputs))


def test_a_checksum_notices_every_kind_of_change():
    original = torch.randint(-(2**31), 2**31, (4, 1, 32), generator=torch.manual_seed(0)).int()

    def checksum(words=original, token=7, position=3):
        slots = torch.tensor([0])
        return int(reference_checksum.checksum(words, slots, ints([token]), ints([position])))

    one_bit = original.clone()
    one_bit[3, 0, 31] ^= 1
    changed = [one_bit, original ^ -(2**31), original.flip(0), original.flip(2), original * 0]
    sums = [checksum(), checksum(token=8), checksum(position=4), checksum(token=3, position=7)]
    sums += map(checksum, changed)
    assert len(set(sums)) == len(sums)
    assert checksum(original * 0, 0, 0) != 0  # or memory that was never written would pass
