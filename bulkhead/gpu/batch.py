import attrs
from torch import Tensor

from bulkhead.gpu.attention import Attend
from bulkhead.gpu.pool import KVPool


@attrs.frozen
class Batch:
    """What a model is given: the tokens of all sequences, end to end."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    last_tokens: Tensor
    """Where each sequence ends. Only these get logits."""
    pool: KVPool
    attend: Attend
