"""What the kernels know of the running requests."""

from typing import NamedTuple

import attrs
from torch import Tensor

REJECTED = -2
"""Stands for the token of a line that is not part of its row's run."""


@attrs.frozen
class RowTables:
    """One row for each running request, int32 unless noted."""

    tokens: Tensor
    """[rows, context + 1]: the prompt, then what has been sampled."""
    pages: Tensor
    """[rows, pages]"""
    lengths: Tensor
    """How many tokens have KV. It advances when a step is sampled, and only here is it exact."""
    admitted: Tensor
    """How many tokens came with the admission. A sample never overwrites one of them."""
    temperature: Tensor
    """float32, as are `top_p` and `min_p`."""
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    keys: Tensor
    """[rows, 2]: 64 bits derived from the request's seed and choice."""
    page_size: int


@attrs.frozen
class Sequences:
    """The rows of one step. Sequence i computes the step's tokens `offsets[i]:offsets[i + 1]`."""

    rows: Tensor
    offsets: Tensor
    token_count: int
    longest: int
    """The most tokens that one sequence computes."""


@attrs.frozen
class Lines:
    """A step's lines of logits: one for each token of a drafted block, and for each other row."""

    rows: Tensor
    ahead: Tensor
    """How far past its row's length the token is that a line draws."""
    offsets: Tensor
    """Sequence i has the lines `offsets[i]:offsets[i + 1]`."""

    def positions(self, tables: RowTables) -> Tensor:
        """Of the tokens that they draw. Not to be asked once the rows have advanced."""
        return tables.lengths[self.rows] + self.ahead


class Piece(NamedTuple):
    """A run of one row's context, and the queries that attend to it."""

    row: int
    position: int
    first_key: int
    """Where the run goes, when the pieces of a pass are gathered end to end."""
    keys: int
    first_query: int
    queries: int


@attrs.frozen
class Pieces:
    """One pass of expanded latent attention. A row has at most one piece in it."""

    host: list[Piece]
    device: Tensor
    """The same, as int32 [pieces, 6]."""

    @property
    def keys(self) -> int:
        return self.host[-1].first_key + self.host[-1].keys
