import copy

import pytest
import torch

from bulkhead.kernels.fused import checksum as fused_checksum
from bulkhead.kernels.fused import layers as fused
from bulkhead.kernels.fused import rows as fused_rows
from bulkhead.kernels.reference import checksum as reference_checksum
from bulkhead.kernels.reference import layers as reference
from bulkhead.kernels.reference import rows as reference_rows
from tests.kernels.tables import assert_close, ints, make_step


@pytest.mark.parametrize("width", [576, 4096])
def test_add_rms_norm(dtype, width):
    update, residual = torch.randn(2, 3, width, dtype=dtype)
    weight, expected_residual = torch.randn(width, dtype=dtype), residual.clone()
    expected = reference.add_rms_norm(update, expected_residual, weight, 0.1)
    assert_close(fused.add_rms_norm(update, residual, weight, 0.1), expected)
    assert torch.equal(residual, expected_residual)


def test_silu_mul(dtype):
    gate_up = torch.randn(3, 2 * 1536, dtype=dtype) * 3
    assert_close(fused.silu_mul(gate_up), reference.silu_mul(gate_up))


@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "dim", "normed"),
    [(9, 3, 64, False), (32, 8, 128, True), (10, 10, 80, True)],
)
def test_rotate_and_store(dtype, query_heads, kv_heads, dim, normed):
    qkv = torch.randn(3, (query_heads + 2 * kv_heads) * dim, dtype=dtype)
    inputs = qkv, torch.randn(3, dim), torch.tensor([5, 0, 2])
    norms = tuple(torch.randn(2, dim, dtype=dtype)) if normed else None
    pool = torch.randn(2, 7, kv_heads, dim, dtype=dtype)
    expected_pool = pool.clone()
    expected = reference.rotate_and_store(*inputs, *expected_pool, norms, 0.1)
    assert_close(fused.rotate_and_store(*inputs, *pool, norms, 0.1), expected)
    assert_close(pool[0], expected_pool[0])
    assert torch.equal(pool[1], expected_pool[1])


@pytest.mark.parametrize("page_size", [1, 7, 16])
def test_locate(device, page_size):
    tables, sequences, _ = make_step([0, 13, 32, 5], [1, 1, 300, 16], page_size)
    located = fused_rows.locate(tables, sequences)
    for actual, expected in zip(located, reference_rows.locate(tables, sequences), strict=True):
        assert torch.equal(actual, expected)
    row = sequences.rows[1]
    slot = tables.pages[row, 13 // page_size] * page_size + 13 % page_size
    assert [each[1] for each in located] == [tables.tokens[row, 13], 13, slot]


@pytest.mark.parametrize("append", [reference_rows.append, fused_rows.append])
def test_append_spares_the_prompt_and_never_stores_a_failed_draw(device, append):
    tables, sequences, _ = make_step([0, 4, 9, 3], [4, 4, 1, 1], admitted=[8, 8, 5, 1])
    expected = copy.deepcopy(tables)
    append(tables, sequences, ints([2001, 2002, 2003, -1]))
    expected.tokens[sequences.rows[1:], ints([8, 10, 4])] = ints([2002, 2003, 0])
    assert torch.equal(tables.tokens, expected.tokens)
    assert tables.lengths[sequences.rows].tolist() == [4, 8, 10, 4]


@pytest.mark.parametrize(("planes", "width"), [(60, 96), (10, 512)])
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
