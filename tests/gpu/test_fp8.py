"""FP8 activations and KV scales in whole models."""

from collections import Counter

import pytest
import torch

from bulkhead.gpu.loader import weights
from bulkhead.gpu.models.transformers_backend import config as backend
from bulkhead.gpu.models.transformers_backend import trace
from bulkhead.kernels.activations import WEIGHT_ONLY_TOKENS, Fp8Activations
from bulkhead.kernels.bundle import Kernels
from bulkhead.messages.config import StartError
from bulkhead.storage.keys import Namespace
from tests.gpu.families import edit, twin_of, write_family, write_for_ranks
from tests.gpu.loader.test_weights import filled
from tests.gpu.oracle import relative_error
from tests.gpu.ranks import BOTH, PP2, TP2, Ranks
from tests.gpu.replica import Replica, configure, oracle_logits, random_prompts

FP8_KV = "--kv-cache-dtype fp8_e4m3"
ON_GPU = "--device cuda --max-running-requests 4 --chunked-prefill-size 512 --max-total-tokens 4096"


@pytest.fixture(autouse=True)
def _describe_in_this_process(monkeypatch):
    monkeypatch.setattr(backend, "describe", trace.describe)


def error_of(replica, folder, lengths):
    outputs, logits = replica.generate(prompts := random_prompts(lengths), 3)
    expected = oracle_logits(twin_of(folder), prompts, outputs, logits[0].device)
    return relative_error(logits, expected)


# Activations


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama-fp8-static", ""),
        ("llama-fp8-static", "--model-impl transformers"),
        ("qwen3.5-moe-fp8", ""),
        ("llama4-fp8", ""),
        ("gemma4-fp8", ""),
        ("deepseek-v3", ""),
        ("gpt-oss-bf16", "--quantization fp8"),
    ],
)
def test_fp8_activations_stay_close(tmp_path, family, flags):
    write_family(family, tmp_path, decisive=True)
    replica = Replica(configure(tmp_path, f"--dtype float32 --fp8-activations always {flags}"))
    assert 0.002 < error_of(replica, tmp_path, [20, 9]) < 0.2


def test_fp8_activations_stay_close_on_two_ranks(tmp_path):
    write_family("llama-fp8-static", tmp_path, num_attention_heads=4, num_key_value_heads=2)
    ranks = Ranks(configure(tmp_path, f"--dtype float32 --fp8-activations always {TP2}"))
    assert 0.002 < error_of(ranks, tmp_path, [20]) < 0.2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", [TP2, PP2], ids=["TP", "PP"])
def test_fp8_activations_in_two_ranks_graphs_err_as_the_reference_does(two_ranks, tmp_path, layout):
    write_for_ranks("llama-fp8-static", tmp_path)
    flags = "--max-running-requests 4 --chunked-prefill-size 16 --max-total-tokens 1024"
    flags, lengths = f"{flags} --dtype bfloat16 --fp8-activations where-faster", [90, 1, 21]
    found = error_of(two_ranks(tmp_path, f"{flags} {layout}"), tmp_path, lengths)
    on_the_cpu = Replica(configure(tmp_path, f"{flags} --attention-backend torch"))
    reference = error_of(on_the_cpu, tmp_path, lengths)
    assert reference / 2 < found < 2 * reference


def test_a_lone_token_is_not_rounded_and_only_attention_leaves_that_to_the_product(tmp_path):
    inputs = Counter()

    class Counting(Kernels):
        def project_fp8(self, hidden, *rest):
            inputs[type(hidden)] += 1
            return Kernels.project_fp8(hidden, *rest)

        def gate_fp8(self, hidden, *rest):
            inputs[type(hidden)] += 1
            return Kernels.gate_fp8(hidden, *rest)

    write_family("llama-fp8-static", tmp_path, num_hidden_layers=2)
    flags = "--dtype float32 --fp8-activations where-faster --disable-radix-cache"
    replica = Replica(configure(tmp_path, flags), Counting())
    inputs.clear()  # of the warm-up
    assert error_of(replica, tmp_path, [WEIGHT_ONLY_TOKENS]) < 1e-4 and not inputs
    assert error_of(replica, tmp_path, [WEIGHT_ONLY_TOKENS + 1]) > 0.002
    assert inputs == {Fp8Activations: 4, torch.Tensor: 1}  # the last layer narrows after its qkv


def test_the_keys_of_stored_pages_do_not_depend_on_fp8_activations(tmp_path):
    write_family("llama-fp8-static", tmp_path, vocab_size=8)
    flags = "", "--fp8-activations where-faster"
    keys = {
        Namespace.of(configure(tmp_path, f), weights.digest(filled(tmp_path, f))) for f in flags
    }
    assert len(keys) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama-fp8-static", "qwen3-moe-fp8"])
def test_fp8_activations_are_the_default_on_the_gpu_and_stay_close(tmp_path, family):
    write_family(family, tmp_path, decisive=True)
    config = configure(tmp_path, f"{ON_GPU} --attention-backend triton")
    assert config.executor.fp8_activations == "where-faster"
    assert error_of(Replica(config), tmp_path, [700, 40, 9]) < 0.2


# KV scales

SPELLINGS = {
    "usual": {"k_scale": 4.0, "v_scale": 4.0},
    "ModelOpt": {"k_proj.k_scale": [4.0], "v_proj.v_scale": [4.0]},
    "one for both": {"kv_scale": 4.0},
    "one for each head": {"k_scale": [[1.0], [4.0]], "v_scale": [[4.0], [0.5]]},
}


def add_scales(folder, scales, layers=(0,)):
    named = {f"model.layers.{n}.self_attn.{key}": scales[key] for key in scales for n in layers}
    edit(folder, lambda tensors: tensors.update({k: torch.tensor(v) for k, v in named.items()}))


def write_out_of_range(folder):
    """Keys are too large for FP8 and values too small, by other factors in each layer."""
    write_family("llama-biased", folder, num_hidden_layers=2, num_attention_heads=4,
                 num_key_value_heads=2)  # fmt: skip
    for layer, size in enumerate([1024.0, 8192.0]):

        def stretch(tensors, prefix=f"model.layers.{layer}.self_attn.", size=size):
            for name, factor in {"q": 1 / size, "k": size, "v": 1 / size, "o": size}.items():
                for kind in ["weight"] if name == "o" else ["weight", "bias"]:
                    if (key := f"{prefix}{name}_proj.{kind}") in tensors:
                        tensors[key] *= factor

        edit(folder, stretch)
        add_scales(folder, {"k_scale": size / 30, "v_scale": 0.03 / size}, [layer])
    return folder


@pytest.mark.parametrize(
    ("start", "flags"),
    [
        (Replica, "--dtype float32"),
        (Replica, "--dtype float32 --model-impl transformers"),
        (Ranks, f"--dtype float32 {BOTH}"),
        pytest.param(Replica, f"{ON_GPU} --attention-backend flashinfer", marks=pytest.mark.gpu),
    ],
)
def test_kv_scales_bring_keys_and_values_into_range(tmp_path, start, flags):
    replica = start(configure(write_out_of_range(tmp_path), f"{FP8_KV} {flags}"))
    assert 0.002 < error_of(replica, tmp_path, [40, 9]) < 0.1


def test_without_its_kv_scales_that_checkpoint_is_far_off(tmp_path):
    def drop(tensors):
        for name in [name for name in tensors if name.endswith("_scale")]:
            del tensors[name]

    edit(write_out_of_range(tmp_path), drop)
    assert error_of(Replica(configure(tmp_path, f"--dtype float32 {FP8_KV}")), tmp_path, [40]) > 0.3


def test_a_successor_reads_the_pool_with_the_same_scales(tmp_path):
    config = configure(write_out_of_range(tmp_path), f"--dtype float32 {FP8_KV}")
    replica, prompts = Replica(config), random_prompts([40])
    expected = replica.generate(prompts, 2)
    replica.take_over(config)
    torch.testing.assert_close(replica.generate(prompts, 2), expected, atol=0.05, rtol=0)
    assert replica.cached_tokens == 32


def test_a_layer_that_reads_the_kv_of_another_uses_its_scales(tmp_path):
    write_family("gemma4-small", tmp_path)
    flags, prompts = f"--dtype float32 {FP8_KV}", random_prompts([20])
    _, unscaled = Replica(configure(tmp_path, flags)).generate(prompts, 1)
    add_scales(tmp_path, {"k_scale": 1 / 4, "v_scale": 1 / 8}, range(3))  # which round alike
    _, scaled = Replica(configure(tmp_path, flags)).generate(prompts, 1)
    assert 0 < relative_error(scaled, unscaled) < 0.05


def test_kv_scales_change_the_digest_only_where_they_change_pages(tmp_path):
    def digest(scales, flags=FP8_KV):
        write_family("llama-fp8-static", tmp_path, vocab_size=8, num_hidden_layers=1)
        add_scales(tmp_path, scales)
        return weights.digest(filled(tmp_path, flags))

    unscaled = digest({}, "")
    assert unscaled == digest({}) == digest({"k_scale": 1.0}) == digest({"k_scale": 4.0}, "")
    (scaled,) = {digest(scales) for scales in SPELLINGS.values()}
    assert len({unscaled, scaled, digest({"k_scale": 4.0}), digest({"v_scale": 4.0})}) == 4


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf, torch.nan, []])
def test_an_unusable_kv_scale_is_refused_by_name(tmp_path, scale):
    write_family("llama-fp8-static", tmp_path, vocab_size=8, num_hidden_layers=1)
    add_scales(tmp_path, {"v_scale": scale})
    with pytest.raises(
        StartError, match=r"layers\.0\.self_attn\.v_scale is .* positive and finite"
    ):
        filled(tmp_path, FP8_KV)
