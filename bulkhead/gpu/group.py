"""What the ranks of one executor do together."""

from torch import Tensor


class Group:
    """A rank that is alone."""

    def add_up(self, partial: Tensor) -> Tensor:
        """The sum over the stage's ranks, in place."""
        return partial

    def gather(self, piece: Tensor) -> Tensor:
        """Those of all the stage's ranks, stacked."""
        return piece[None]

    def send(self, stream: Tensor) -> None:
        """To the next stage."""
        raise NotImplementedError

    def receive(self, stream: Tensor) -> Tensor:
        """From the stage before, in place."""
        raise NotImplementedError


ALONE = Group()
