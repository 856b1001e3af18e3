"""What only some families and formats have, against transformers."""

import pytest

from tests.gpu.families import twin_of, write_family
from tests.gpu.oracle import (
    CROWDED,
    assert_as_close_as_transformers,
    assert_greedy_equals_transformers,
    in_turn,
    joined,
    relative_error,
)
from tests.gpu.replica import Replica, configure, oracle_logits, random_prompts

BACKENDS = ["triton", "flashinfer"]


def test_a_long_prompt_takes_the_expanded_form_of_latent_attention(tmp_path):
    write_family("deepseek-v2", tmp_path)
    prompts = random_prompts([150, 14])
    generated = Replica(configure(tmp_path, "--dtype float32")).generate(prompts, 4)
    assert_greedy_equals_transformers(twin_of(tmp_path), prompts, *generated)


@pytest.mark.parametrize(("page_size", "cached"), [(1, 6), (1, 17), (4, 0), (16, 16)])
def test_prompts_prefixes_and_decodes_around_the_end_of_a_chunk(tmp_path, page_size, cached):
    write_family("llama4", tmp_path)
    replica = Replica(configure(tmp_path, f"--dtype float32 --page-size {page_size}"))
    prompts = random_prompts([15, 16, 17, 20, 31, 32, 33], shared=cached)
    if cached:
        replica.generate([prompts[-1][: cached + 1]], 1)
    generated = replica.generate(prompts, 3)
    assert replica.cached_tokens >= 4 * cached
    assert_greedy_equals_transformers(twin_of(tmp_path), prompts, *generated)


@pytest.mark.parametrize(
    ("family", "flag"),
    [
        ("gpt-oss", "--kv-cache-dtype fp8_e4m3"),
        ("deepseek-v2-lite", "--kv-cache-dtype fp8_e4m3"),
        ("llama4", "--quantization fp8"),
        ("gpt-oss-bf16", "--quantization fp8"),
        ("deepseek-v2", "--quantization fp8"),
    ],
)
def test_rounding_to_fp8_stays_close(tmp_path, family, flag):
    """FP8 rounds a value by about 3%, and a layer adds up several such errors."""
    write_family(family, tmp_path, decisive=True)
    prompts = random_prompts([40, 9])
    outputs, logits = Replica(configure(tmp_path, f"--dtype float32 {flag}")).generate(prompts, 4)
    assert 0.002 < relative_error(logits, oracle_logits(twin_of(tmp_path), prompts, outputs)) < 0.15


@pytest.mark.parametrize(
    "family",
    [
        "gpt-oss",
        "deepseek-v3",
        "gemma3",
        "gemma3-vision",
        "gemma4-moe",
        "gemma4-small",
        "qwen2-tied",
    ],
)
def test_logits_in_16_bits_on_the_cpu(tmp_path, family):
    write_family(family, tmp_path, decisive=True)
    prompts = random_prompts([33, 50], shared=32)
    generated = Replica(configure(tmp_path, CROWDED)).generate(prompts, 6)
    assert_as_close_as_transformers(twin_of(tmp_path), "bfloat16", prompts, *generated)


def on_the_gpu(folder, backend, flags):
    flags += f" --device cuda --attention-backend {backend} --max-running-requests 12"
    return Replica(configure(folder, f"{flags} --cuda-graph-max-bs 9"))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-v2-lite"])
def test_fp8_kv_stays_close_on_the_gpu(tmp_path, family):
    write_family(family, tmp_path, decisive=True)
    flags = "--kv-cache-dtype fp8_e4m3 --chunked-prefill-size 256 --max-total-tokens 4096"
    prompts = random_prompts([300, 9])
    outputs, logits = on_the_gpu(tmp_path, "flashinfer", flags).generate(prompts, 4)
    expected = oracle_logits(twin_of(tmp_path), prompts, outputs, device="cuda")
    assert 0.002 < relative_error(logits, expected) < 0.15


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cached_prompt_that_ends_in_a_partial_chunk_at_real_size(tmp_path, backend):
    sizes = {"attention_chunk_size": 8192, "floor_scale": 8192, "max_position_embeddings": 10260}
    write_family("llama4", tmp_path, decisive=True, **sizes)
    flags = "--page-size 4 --chunked-prefill-size 8192 --max-total-tokens 32768"
    replica = on_the_gpu(tmp_path, backend, flags)
    short, long, *at_the_edge = random_prompts([3293, 3292 + 6958, 8189, 8193], shared=3292)
    first = in_turn(replica, [([short], 1), ([long], 8)])
    assert replica.cached_tokens == 3292
    results = joined(first, in_turn(replica, [(at_the_edge, 8)]))
    assert_as_close_as_transformers(twin_of(tmp_path), "bfloat16", *results)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("family", "heads"), [("deepseek-v3", 8), ("deepseek-v2-lite", 16)])
def test_latent_attention_in_padded_graphs(tmp_path, family, heads, backend):
    """Batches rise from 1 to 12 and fall again. Later ones read the pages of the earlier."""
    counts = {"num_attention_heads": heads, "num_key_value_heads": heads}
    write_family(family, tmp_path, decisive=True, **counts)
    flags = "--page-size 64 --chunked-prefill-size 512 --max-total-tokens 8192"
    # DeepSeek V3's weights are FP8, and the oracle does not round its activations.
    replica = on_the_gpu(tmp_path, backend, f"{flags} --fp8-activations never")
    prompts = random_prompts([1, 63, 64, 65, 1700, 127, 300, 2, 200, 128, 129, 90], shared=64)
    rising = [(prompts[:size], 3) for size in range(1, 13)]
    results = in_turn(replica, [*rising, (prompts, list(range(4, 28, 2)))])
    assert_as_close_as_transformers(twin_of(tmp_path), "bfloat16", *results)
