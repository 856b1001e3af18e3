"""What the published comparisons rest on."""

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.random_weights import write_weights
from benchmarks.shapes import SHAPES, write_shape
from tests.gpu.replica import Replica, configure, random_prompts

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "moe_intermediate_size": 128,
    "num_experts": 32,
    "vocab_size": 49152,
}


@pytest.mark.parametrize(
    "shape", ["qwen3-0.6b", "qwen3-8b-fp8", "qwen3-8b-int4", "qwen3-30b-a3b-fp8", "gpt-oss-20b"]
)
def test_random_weights_load_and_give_logits_of_a_usual_size(tmp_path, monkeypatch, shape):
    monkeypatch.setitem(SHAPES, shape, SHAPES[shape] | SMALL)
    write_shape(shape, tmp_path)
    write_weights(tmp_path)

    first, second = (load_file(tmp_path / f"model-0000{n}.safetensors") for n in (1, 2))
    largest = max(first, key=lambda name: first[name].nbytes)
    own, other = first[largest], second[largest.replace("layers.0", "layers.1")]
    assert (own.view(torch.uint8) != 0).float().mean() > 0.9
    assert not own.view(torch.uint8).equal(other.view(torch.uint8))

    replica = Replica(configure(tmp_path, "--max-total-tokens 256"))
    _, [logits] = replica.generate(random_prompts([20]), 2)
    assert 0.5 < logits.std() < 2
