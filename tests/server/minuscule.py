"""A model whose every output depends on all of its KV, and whose server starts quickly.

The pages in `format-1` were computed with it, so none of its bits may change. Unlike those of other
generators, the draws of `RandomState` are the same in every release.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

VOCAB, WIDTH, KV_WIDTH, LAYERS = 1024, 32, 16, 2
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "rope_theta": 10000.0,
    "torch_dtype": "float32",
    "tie_word_embeddings": False,
}


def weights(layers=LAYERS, kv_width=KV_WIDTH):
    shapes = {"model.embed_tokens": (VOCAB, WIDTH), "lm_head": (VOCAB, WIDTH), "model.norm": WIDTH}
    for layer in (f"model.layers.{index}" for index in range(layers)):
        for name in ("self_attn.q", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"):
            shapes[f"{layer}.{name}_proj"] = WIDTH, WIDTH
        for name in "kv":
            shapes[f"{layer}.self_attn.{name}_proj"] = kv_width, WIDTH
        for name in ("input", "post_attention"):
            shapes[f"{layer}.{name}_layernorm"] = WIDTH
    draw, tensors = np.random.RandomState(0), {}
    for name, shape in shapes.items():
        values = draw.randint(-128, 128, shape, np.int32) / 256 + name.endswith("norm")
        tensors[f"{name}.weight"] = values.astype(np.float32)
    return tensors


def write(folder, tensors=None, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    save_file(tensors or weights(), folder / "model.safetensors")
    return write_tokenizer(folder)


def write_tokenizer(folder, vocab=VOCAB):
    """Each token is spelt as its id, so equal texts are equal tokens."""
    words = models.WordLevel({str(token): token for token in range(vocab)}, "0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder
