"""Checks a resolved `Config`, in which every default has been filled in."""

import logging

from bulkhead.config import hardware
from bulkhead.config.model import ModelConfig
from bulkhead.messages.config import Config, StartError
from bulkhead.messages.model import ModelSpec

log = logging.getLogger(__name__)

RECURRENT_PAGE_SIZES = range(8, 33)


def validate(config: Config, checkpoint: ModelConfig, tokenizer_ids: int) -> None:
    """Raises `StartError` if the settings do not suit each other, the model or the machine."""
    model, limits, max_positions = config.model, config.limits, checkpoint.max_positions
    if config.executor.device == "cuda":
        hardware.check_gpu_count(config)
    if config.parallelism.stages > 1 and not checkpoint.stackable:
        raise StartError(f"--pp-size: the layers of {model.architecture} cannot be cut into stages")
    if config.speculation and config.parallelism.stages > 1:
        raise StartError("--speculative-algorithm does not work in a pipeline; use --tp-size")
    if config.executor.routed_experts:
        _check_routed_experts(model)
    # Other special tokens may lack an embedding, as an image's does in a text-only model. A prompt
    # that has one is refused.
    tokenizer_ids = max([tokenizer_ids, *(token + 1 for token in model.end_token_ids)])
    if tokenizer_ids > model.vocab_size:
        raise StartError(
            f"the tokenizer has {tokenizer_ids} ids, more than the model's vocab_size of "
            f"{model.vocab_size}"
        )
    if limits.context_length > max_positions:
        raise StartError(
            f"--context-length {limits.context_length} is above the model's {max_positions} "
            "(max_position_embeddings)"
        )
    if model.recurrence and limits.page_size not in RECURRENT_PAGE_SIZES:
        log.warning(
            "--page-size %d is costly with recurrent layers, which write their whole state after "
            "every page and keep each token's inputs until then; the default suits them",
            limits.page_size,
        )
    if limits.context_length < 2:
        raise StartError("--context-length must hold a prompt token and an output token")
    if (pool := config.executor.max_total_tokens) is not None and pool < limits.page_size:
        raise StartError(
            f"--max-total-tokens {pool} is less than one page (--page-size {limits.page_size})"
        )


def _check_routed_experts(model: ModelSpec) -> None:
    flag = "--enable-return-routed-experts"
    if not any(layer.mlp.num_experts for layer in model.layers):
        raise StartError(f"{flag}: this {model.architecture} has no experts")
    if model.pooling:
        raise StartError(f"{flag}: a model for embeddings or scores does not return them")
    if model.implementation != "native":
        raise StartError(f"{flag} does not work with transformers' code for {model.architecture}")
