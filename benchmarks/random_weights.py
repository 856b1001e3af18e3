"""Writes random weights for a shape's folder, so that two servers can load the same values.

    python -m benchmarks.random_weights FOLDER

Their own dummy weights do not compare. A GPU multiplies zeros faster than other values, and weights
decide how many experts a batch reads. vLLM 0.26 draws FP8 weights so small that 98% round to zero,
and does not initialise packed ones.
"""

import argparse
import functools
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.formats import SCHEMES, compressed_int4

Shape: TypeAlias = tuple[int, ...]

QUANTIZED = {"fp8": SCHEMES["fp8-blocks"], "compressed-tensors": compressed_int4(128)}
MXFP4_RMS = 2.9
"""The root mean square of MXFP4's sixteen values."""


def _parameters(folder: Path) -> Iterator[tuple[str, Shape]]:
    """Names and shapes as published. transformers stacks the experts that Qwen stores apart."""
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        module, _, matrix = name.rpartition(".")
        if parameter.dim() < 3 or config.model_type == "gpt_oss":
            yield name, tuple(parameter.shape)
            continue
        experts, outputs, inputs = parameter.shape
        parts = matrix.removesuffix("_proj").split("_")
        for expert, part in itertools.product(range(experts), parts):
            yield f"{module}.{expert}.{part}_proj.weight", (outputs // len(parts), inputs)


def _std(name: str, inputs: int, config: dict[str, Any]) -> float:
    """The scales of `bulkhead.gpu.loader.dummy`, which keep tokens and so their experts apart."""
    if "embed_tokens" in name and not config.get("tie_word_embeddings"):
        return 1.0
    gain = 1 / config["num_hidden_layers"] if "o_proj" in name else 1
    return float((gain / inputs) ** 0.5)


def _mxfp4(experts: int, inputs: int, outputs: int) -> dict[str, Tensor]:
    groups = experts, outputs, inputs // 32
    exponent = torch.tensor(inputs**-0.5 / MXFP4_RMS).log2().round()
    return {
        "blocks": torch.randint(256, (*groups, 16), dtype=torch.uint8),
        "scales": torch.full(groups, 127 + int(exponent), dtype=torch.uint8),
    }


def _matrix(shape: Shape, std: float, scheme: str | None) -> dict[str, Tensor]:
    weight = torch.randn(shape) * std
    return QUANTIZED[scheme].round(weight)[0] if scheme else {"weight": weight.bfloat16()}


def _tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Draws each size of matrix once, and rolls it for each use. Drawing all would take minutes."""
    config = json.loads((folder / "config.json").read_text())
    method = config.get("quantization_config", {}).get("quant_method")
    matrix, mxfp4 = functools.cache(_matrix), functools.cache(_mxfp4)
    for name, shape in _parameters(folder):
        if len(shape) == 1 or name.endswith("bias"):
            yield name, torch.full(shape, float("norm" in name), dtype=torch.bfloat16)
            continue
        if len(shape) == 3:
            parts = {f"{name}_{word}": part for word, part in mxfp4(*shape).items()}
        else:
            scheme = method if method in QUANTIZED and "_proj" in name else None
            drawn = matrix(shape, _std(name, shape[1], config), scheme)
            parts = {name.removesuffix("weight") + word: part for word, part in drawn.items()}
        shift = int(torch.randint(1 << 20, ()))
        for stored, part in parts.items():
            if part.dim() > 1:  # as bytes, since torch cannot roll FP8
                yield stored, part.view(torch.uint8).roll(shift, 0).view(part.dtype)
            else:
                yield stored, part.clone()


def write_weights(folder: Path) -> None:
    """Writes a file for each layer of a Qwen3, Qwen3-MoE or gpt-oss shape."""
    torch.manual_seed(0)
    files: dict[str, str] = {}
    layers = itertools.groupby(_tensors(folder), lambda pair: re.findall(r"layers\.\d+", pair[0]))
    for number, (_, tensors) in enumerate(layers):
        save_file(own := dict(tensors), folder / (file := f"model-{number:05}.safetensors"))
        files |= dict.fromkeys(own, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as benchmarks/shapes.py has written it")
    write_weights(parser.parse_args().folder)
