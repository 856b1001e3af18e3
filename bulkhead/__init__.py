"""An LLM inference server that a GPU fault does not take down."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bulkhead.engine.engine import Engine

__version__ = "0.1.0"
__all__ = ["Engine", "__version__"]


def __getattr__(name: str) -> object:
    # On demand, because every actor imports this package and none of them needs an engine.
    if name != "Engine":
        raise AttributeError(f"module 'bulkhead' has no attribute {name!r}")
    from bulkhead.engine.engine import Engine

    return Engine
