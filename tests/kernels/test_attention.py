import math

import numpy as np
import pytest
import torch

from bulkhead.kernels.fused import attention as fused
from bulkhead.kernels.fused import checksum as fused_checksum
from bulkhead.kernels.fused import layers as fused_layers
from bulkhead.kernels.fused import rows as fused_rows
from bulkhead.kernels.reference import attention as reference
from bulkhead.kernels.reference import checksum as reference_checksum
from bulkhead.kernels.reference import rows as reference_rows
from tests.kernels.tables import assert_close, make_step

# (pasts, counts, page size, query heads, KV heads, dim)
CASES = {
    "decode": ([0, 63, 64, 300], [1, 1, 1, 1], 16, 9, 3, 64),
    "few queries": ([0, 62, 130], [3, 5, 1], 1, 5, 1, 128),
    "prefill": ([0, 70, 7], [70, 90, 1], 7, 4, 2, 80),
}


def slots_of(tables, row, length):
    positions = torch.arange(length)
    pages = tables.pages[row, positions // tables.page_size].long()
    return pages * tables.page_size + positions % tables.page_size


def make_case(dtype, pasts, counts, page_size, query_heads, kv_heads, dim):
    """Every slot that no sequence owns holds NaN."""
    tables, sequences, slots = make_step(pasts, counts, page_size)
    pool = torch.full((2, slots, kv_heads, dim), math.nan, dtype=dtype)
    for row, past, count in zip(sequences.rows, pasts, counts, strict=True):
        owned = slots_of(tables, row, past + count)
        pool[:, owned] = torch.randn(2, past + count, kv_heads, dim, dtype=dtype)
    return torch.randn(sum(counts), query_heads, dim, dtype=dtype) * 2, *pool, tables, sequences


def by_definition(queries, keys, values, tables, sequences):
    group, outputs = queries.shape[1] // keys.shape[1], []
    parts = queries.split(sequences.offsets.diff().tolist())
    for row, query in zip(sequences.rows, parts, strict=True):
        past = int(tables.lengths[row])
        slots = slots_of(tables, row, past + len(query))
        key, value = (each[slots].double().repeat_interleave(group, 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", query.double(), key) / math.sqrt(query.shape[-1])
        scores += torch.full(scores.shape[1:], -math.inf).triu(past + 1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value))
    return torch.cat(outputs)


def run_fused(queries, keys, values, tables, sequences, programs=None):
    lines = np.array(sequences.offsets.diff().tolist()) * (queries.shape[1] // keys.shape[1])
    tilings = fused.tilings_for(keys.shape[2] * keys.itemsize, keys.device)
    tiling = fused.choose_tiling(tilings, lines.max())
    if programs:
        tiling = fused.Tiling(tiling.lines, tiling.keys, tiling.warps, tiling.stages, programs)
    tiles = torch.as_tensor(fused.cut_tiles(lines, 0, tiling))
    out = torch.full_like(queries, math.nan)
    fused.attend(out, queries, keys, values, tables, sequences, tiles, tiling)
    return out


@pytest.mark.parametrize("case", CASES)
def test_the_reference(case):
    *tensors, tables, sequences = inputs = make_case(torch.float32, *CASES[case])
    actual = reference.attend(*tensors, reference.group_sequences(tables, sequences))
    assert_close(actual, by_definition(*inputs))


@pytest.mark.parametrize("programs", [1, 48], ids=["whole", "split"])
@pytest.mark.parametrize("case", CASES)
def test_the_fused_kernel(dtype, case, programs):
    inputs = make_case(dtype, *CASES[case])
    assert_close(run_fused(*inputs, programs), by_definition(*inputs))


@pytest.mark.gpu
def test_every_kernel_reaches_slots_past_two_to_the_31_elements():
    with torch.device("cuda"):
        kv_heads, dim, page_size = 8, 128, 16
        first_page = 2**32 // (kv_heads * dim * page_size)
        tables, sequences, slot_count = make_step([0, 0], [40, 1], page_size, first_page)
        pool = torch.zeros(2, slot_count, kv_heads, dim, dtype=torch.bfloat16)
        ids, positions, slots = fused_rows.locate(tables, sequences)
        assert torch.equal(slots, reference_rows.locate(tables, sequences)[2])

        qkv = torch.randn(41, 4 * kv_heads * dim, dtype=torch.bfloat16)
        angles = torch.randn(41, dim)
        queries = fused_layers.rotate_and_store(qkv, angles, slots, *pool, None, 0.0)
        assert torch.equal(pool[1, slots].flatten(1), qkv[:, -kv_heads * dim :])
        assert not pool[:, : 2**16].any()  # where a 32-bit offset would have wrapped to

        inputs = queries, *pool, tables, sequences
        assert_close(run_fused(*inputs), by_definition(*inputs))
        checked = pool.flatten(2).view(torch.int32), slots, ids, positions
        assert torch.equal(fused_checksum.checksum(*checked), reference_checksum.checksum(*checked))
