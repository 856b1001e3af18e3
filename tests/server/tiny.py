"""A model that costs almost nothing to run, with a real tokenizer. Its text is nonsense."""

import json
import random
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

VOCAB, WIDTH, CONTEXT = 49152, 32, 32768
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": CONTEXT,
    "torch_dtype": "float32",
    "tie_word_embeddings": False,
}
MATRICES = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o"]
MATRICES += ["mlp.gate", "mlp.up", "mlp.down"]


def write_config(folder, tokenizer_folder):
    """Enough for `--load-format dummy`."""
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(Path(tokenizer_folder, name))
    return folder


def write_weights(folder, without=None):
    shapes = {"model.embed_tokens": (VOCAB, WIDTH), "lm_head": (VOCAB, WIDTH), "model.norm": WIDTH}
    for layer in range(CONFIG["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}_proj": (WIDTH, WIDTH) for name in MATRICES}
        for norm in ("input", "post_attention"):
            shapes[f"model.layers.{layer}.{norm}_layernorm"] = WIDTH
    draw = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": draw.standard_normal(shape, np.float32) / 2
        for name, shape in shapes.items()
        if name != without
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def prompt(seed, length=40):
    """Ids below 1000, which leaves the rest for poison."""
    return random.Random(seed).choices(range(10, 1000), k=length)


def request(seed, max_tokens=CONTEXT - 1000, **fields):
    """By default it goes on for minutes: until the test hangs up."""
    body = {"prompt": prompt(seed), "max_tokens": max_tokens, "ignore_eos": True}
    return {**body, "temperature": 0.3, "seed": seed, **fields}
