"""Causal attention over paged KV, batched over sequences of like shape."""

from collections import defaultdict

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from bulkhead.kernels.tables import RowTables, Sequences

MAX_GATHERED_SLOTS = 16384
"""Bounds the copy of one layer's KV that a group makes, unless one sequence alone is longer."""


@attrs.frozen
class Group:
    """Sequences with equally many queries and contexts within a factor of two."""

    tokens: Tensor
    """[sequences * queries]: where they are in the step."""
    slots: Tensor
    """[sequences, context]. Padding repeats a real slot: masking would not hide a stale NaN."""
    visible: Tensor | None
    """[sequences, 1, queries, context], or None if everything is."""


def group_sequences(tables: RowTables, sequences: Sequences) -> list[Group]:
    counts = sequences.offsets.diff()
    lengths = tables.lengths[sequences.rows] + counts
    alike: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, (count, length) in enumerate(zip(counts.tolist(), lengths.tolist(), strict=True)):
        alike[count, max(8, length.bit_length())].append(index)

    groups = []
    for (count, bits), indices in alike.items():
        for members in counts.new_tensor(indices).split(max(1, MAX_GATHERED_SLOTS >> bits)):
            ends = lengths[members, None]
            query = torch.arange(count, device=ends.device)
            context = torch.arange(int(ends.max()), device=ends.device)
            positions = torch.minimum(context, ends - 1)
            pages = tables.pages[sequences.rows[members, None], positions // tables.page_size]
            visible = context <= (ends - count + query)[:, None, :, None]
            groups.append(
                Group(
                    tokens=(sequences.offsets[members, None] + query).flatten(),
                    slots=pages.long() * tables.page_size + positions % tables.page_size,
                    visible=None if visible.all() else visible,
                )
            )
    return groups


def attend(queries: Tensor, keys: Tensor, values: Tensor, groups: list[Group]) -> Tensor:
    """`queries` and the result are [tokens, heads, dim]; the others, [slots, KV heads, dim]."""
    if len(groups) == 1:  # it has every token, in order
        return _attend_group(queries, keys, values, groups[0])
    out = queries.new_empty(queries.shape)
    for group in groups:
        out[group.tokens] = _attend_group(queries[group.tokens], keys, values, group)
    return out


def _attend_group(queries: Tensor, keys: Tensor, values: Tensor, group: Group) -> Tensor:
    (tokens, heads, dim), kv_heads = queries.shape, keys.shape[1]
    (size, context), slots = group.slots.shape, group.slots.view(-1)
    key = keys.index_select(0, slots).view(size, context, kv_heads, dim).transpose(1, 2)
    value = values.index_select(0, slots).view(size, context, kv_heads, dim).transpose(1, 2)
    if tokens == size:
        # The heads that share a KV head become its queries, and read it once.
        query = queries.view(size, kv_heads, -1, dim)
        result = F.scaled_dot_product_attention(query, key, value, group.visible)
    else:
        query = queries.view(size, -1, heads, dim).transpose(1, 2)
        result = F.scaled_dot_product_attention(query, key, value, group.visible, enable_gqa=True)
        result = result.transpose(1, 2)
    return result.reshape(-1, heads, dim)
