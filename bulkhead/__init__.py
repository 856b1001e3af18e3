"""An LLM inference server that a GPU fault does not take down."""

__version__ = "0.1.0"
