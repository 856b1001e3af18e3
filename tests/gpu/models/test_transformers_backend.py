"""Architectures that transformers defines: they equal it, or are refused by name."""

import json
import logging

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from bulkhead.gpu.layers.linear import Projection
from bulkhead.gpu.models.transformers_backend import config as backend
from bulkhead.gpu.models.transformers_backend import trace
from bulkhead.gpu.runner import sizing
from bulkhead.messages.config import StartError
from bulkhead.messages.requests import SamplingParams
from bulkhead.storage.format1 import model_facts
from tests.gpu.definitions import DEFINITIONS, MIXED, SMALL, save, small_config, write_definition
from tests.gpu.families import edit, twin_of, write_family
from tests.gpu.models.test_registry import generate_through_a_takeover
from tests.gpu.oracle import (
    CROWDED,
    assert_as_close_as_transformers,
    assert_greedy_equals_transformers,
    in_turn,
    joined,
    relative_error,
)
from tests.gpu.ranks import BOTH, PP3, TP2, TP4, Ranks
from tests.gpu.replica import Replica, configure, oracle_logits, random_prompts, tokens_of

in_its_own_process = backend.describe

LAYOUTS = {
    "mistral": (TP4, PP3),
    "phi4": (BOTH,),
    "glm4-moe": (TP2,),
    "olmo3": (TP4,),
    "gemma2": (BOTH,),
    "gpt2": (BOTH,),
}


@pytest.fixture(autouse=True)
def _describe_in_this_process(monkeypatch):
    monkeypatch.setattr(backend, "describe", trace.describe)


def write_config(folder, config, architecture=None):
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config.architectures = [architecture or model.__name__]
    config.save_pretrained(folder)
    return folder


def distilgpt2():
    patterns = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=patterns)
    texts = "The Eiffel Tower is located in the city of", "Hello", "One, two, three, " * 9
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    return folder, [tokenizer.encode(text).ids for text in texts]


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("name", DEFINITIONS)
def test_parity_takeover_and_ranks_on_the_cpu(tmp_path, name):
    """The prompts are longer than every window."""
    folder = write_definition(name, tmp_path)
    flags = f"{CROWDED} --dtype float32 --page-size 4 --context-length 1024"
    replica = Replica(config := configure(folder, flags))
    assert config.model.implementation == "transformers"

    prompts = random_prompts([33, 19, 1, 50, 70], shared=32)
    crowded = in_turn(replica, [(prompts, [48, 48, 48, 48, 8]), (prompts[-1:], 2)])
    assert replica.admissions > len(prompts) + 1, "nothing was preempted"
    assert replica.cached_tokens > 0
    prompts = random_prompts([30, 1, 21], shared=16, seed=1)
    _, tokens, logits = resumed = generate_through_a_takeover(replica, config, prompts, 7)
    assert_greedy_equals_transformers(folder, *joined(crowded, resumed))

    for layout in LAYOUTS.get(name, ()):
        split = Ranks(configure(folder, f"{flags} {layout}")).generate(prompts, 3)
        assert split[0] == [output[:3] for output in tokens], layout
        torch.testing.assert_close(split[1], [rows[:3] for rows in logits], atol=2e-4, rtol=0)


def test_distilgpt2_with_its_real_weights(monkeypatch, caplog):
    monkeypatch.setattr(backend, "describe", in_its_own_process)
    folder, prompts = distilgpt2()
    with caplog.at_level(logging.INFO):
        replica = Replica(config := configure(folder, "--max-total-tokens 512"))
    assert "of those of transformers' own forward pass" in caplog.text
    assert config.limits.context_length == 1024
    results = generate_through_a_takeover(replica, config, prompts, 8)
    assert_greedy_equals_transformers(folder, *results)


@pytest.mark.parametrize("name", ["qwen3-moe-fp8", "qwen2-tied"])
def test_a_family_of_ours_can_be_served_through_transformers(tmp_path, name):
    write_family(name, tmp_path)
    config = configure(tmp_path, "--model-impl transformers --dtype float32")
    prompts = random_prompts([30, 5])
    generated = Replica(config).generate(prompts, 4)
    assert_greedy_equals_transformers(twin_of(tmp_path), prompts, *generated)
    assert model_facts(config.model) != model_facts(configure(tmp_path).model)


def test_mistral_with_a_vision_tower_serves_its_text(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    config = transformers.Mistral3Config(
        text_config=small_config("mistral"),
        vision_config=transformers.PixtralVisionConfig(num_attention_heads=4, **tower),
        tie_word_embeddings=False,
    )
    save(transformers.Mistral3ForConditionalGeneration(config), tmp_path)
    whole = transformers.Mistral3ForConditionalGeneration.from_pretrained(tmp_path).float()
    prompts = random_prompts([30])
    _, [logits] = Replica(configure(tmp_path, "--dtype float32")).generate(prompts, 1)
    expected = whole(torch.tensor(prompts)).logits[0, -1:].detach()
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_long_rope_keeps_the_table_of_the_context_length(tmp_path, caplog):
    write_definition("phi4", tmp_path, original_max_position_embeddings=32)
    short, long = (
        configure(tmp_path, f"--dtype float32 {f}") for f in ("", "--context-length 128")
    )
    assert short.limits.context_length == 32
    assert "up to --context-length 32, the default" in caplog.text
    assert model_facts(short.model) != model_facts(long.model)
    for config, length in (short, 20), (long, 50):
        prompts = random_prompts([length])
        assert_greedy_equals_transformers(tmp_path, prompts, *Replica(config).generate(prompts, 4))


def test_an_override_of_rope_keeps_the_other_settings(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    write_definition("mistral", tmp_path / "plain", rope_parameters=rope)
    write_definition("mistral", tmp_path / "yarn", rope_parameters=rope | yarn)
    override = json.dumps({"rope_scaling": yarn}, separators=(",", ":"))
    config = configure(tmp_path / "plain", f"--dtype float32 --hf-overrides {override}")
    assert config.limits.context_length == 8192
    prompts = random_prompts([30])
    generated = Replica(config).generate(prompts, 4)
    assert_greedy_equals_transformers(tmp_path / "yarn", prompts, *generated)


def test_weights_are_fused_split_and_quantised_like_ours(tmp_path):
    write_definition("glm4", tmp_path)
    prompts, flags = random_prompts([30]), f"--dtype float32 --quantization fp8 {TP2}"
    replica = Ranks(configure(tmp_path, flags))
    outputs, logits = replica.generate(prompts, 2)
    assert 1e-3 < relative_error(logits, oracle_logits(tmp_path, prompts, outputs)) < 0.2
    layer = replica.prepared.runner.model.layers[0]
    held = {name: m.weight for name, m in layer.named_modules() if isinstance(m, Projection)}
    assert {weight.dtype for weight in held.values()} == {torch.float8_e4m3fn}
    assert held["mlp.gate_up_proj"].shape == (192, 128)
    assert held["self_attn.q_proj"].shape == (128, 128)


def test_random_weights_and_ngram_drafts(tmp_path):
    write_definition("mixtral", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    flags, sampled = "--dtype float32 --load-format dummy", []
    for more in "", "--speculative-algorithm NGRAM":
        replica = Replica(configure(tmp_path, f"{flags} {more}"))
        [reply] = replica.run([[5, 6, 7] * 4], [SamplingParams(12)])
        sampled.append(tokens_of(reply))
    assert sampled[0] == sampled[1] and len(sampled[0]) == 12


@pytest.mark.parametrize(
    ("model_type", "keys", "reason"),
    [
        ("falcon_h1", {}, "layers of the type|recurrent layers"),
        ("mamba", {}, "layers of the type|recurrent layers"),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, "layers of the type conv"),
        ("llama4_text", {"attention_chunk_size": 16}, "layers of the type chunked_attention"),
        ("recurrent_gemma", {}, "is a convolution over tokens|layers of the type"),
        ("bloom", {}, "its attention cannot be replaced"),
        ("gemma3_text", MIXED | {"use_bidirectional_attention": True}, "neither causal nor"),
        ("mistral", {"is_causal": False}, "neither causal nor|takes is_causal"),
        ("mixtral", {"hidden_act": "relu"}, "MixtralExperts are not plain"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, model_type, keys, reason):
    write_config(tmp_path, small_config(model_type, **keys))
    with pytest.raises(StartError, match=f"cannot be served through transformers.*({reason})"):
        configure(tmp_path, "--model-impl transformers --load-format dummy")


@pytest.mark.parametrize(
    ("keys", "flags", "reason"),
    [
        ({"model_type": "new", "auto_map": {"AutoConfig": "code.Config"}}, "", "no code of a chec"),
        ({"architectures": ["OtherForCausalLM"]}, "", "not its causal language model for mistral"),
        ({"architectures": ["MistralForTokenClassification"]}, "", "is not supported; Bulkhead"),
        ({}, "--model-impl vllm", "MistralForCausalLM is not supported; Bulkhead runs Llama"),
        ({}, "--speculative-algorithm DFLASH", "can speculate only with NGRAM"),
    ],
)
def test_other_refusals(tmp_path, keys, flags, reason):
    path = write_definition("mistral", tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    with pytest.raises(StartError, match=reason):
        configure(tmp_path, flags)


def change_mistrals_mlp(monkeypatch, change):
    mlp = transformers.models.mistral.modeling_mistral.MistralMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, hidden: forward(self, change(hidden)))


def test_state_that_passes_between_sequences_fails_the_check_at_the_start(tmp_path, monkeypatch):
    change_mistrals_mlp(monkeypatch, lambda hidden: hidden.cumsum(-2))
    config = configure(write_definition("mistral", tmp_path))
    with pytest.raises(StartError, match="differ from those of its own forward pass"):
        Replica(config)


def scale_weights(folder, factor, *modules):
    def scale(weights):
        for name in weights:
            if name.split(".")[-2] in modules:
                weights[name] = weights[name] * factor

    edit(folder, scale)
    return folder


def test_a_model_is_served_in_float16_though_transformers_scores_overflow(tmp_path, caplog):
    """As Pythia's do."""
    folder = scale_weights(write_definition("mistral", tmp_path), 1000, "q_proj", "k_proj")
    [tokens], _ = Replica(configure(folder, "--dtype float16")).generate(random_prompts([9]), 3)
    assert len(tokens) == 3 and "that overflows in float16" in caplog.text


def test_a_model_whose_activations_overflow_is_refused_with_a_wider_type(tmp_path):
    folder = scale_weights(write_definition("mistral", tmp_path), 1000, "gate_proj", "up_proj")
    with pytest.raises(StartError, match="not finite in float16; try --dtype bfloat16"):
        Replica(configure(folder, "--dtype float16"))
    Replica(configure(folder, "--dtype bfloat16"))


@pytest.mark.parametrize(("replicas", "compared"), [(1, True), (4, False)])
def test_the_check_needs_only_the_weights_and_memory_for_every_replica(
    tmp_path, monkeypatch, caplog, replicas, compared
):
    """A reload may find no other file of the checkpoint."""
    config = configure(write_definition("mistral", tmp_path), f"--dp-size {replicas}")
    for name in "config.json", "generation_config.json":
        (tmp_path / name).unlink()
    room = 4 * (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr(sizing, "spare_host_bytes", lambda: room)
    with caplog.at_level(logging.INFO):
        Replica(config)
    assert ("the logits are within" in caplog.text) == compared
    assert ("no memory for a second copy" in caplog.text) != compared


def test_positions_from_the_order_of_the_batch_are_refused(tmp_path, monkeypatch):
    change_mistrals_mlp(monkeypatch, lambda hidden: hidden + torch.arange(hidden.shape[1])[:, None])
    with pytest.raises(StartError, match="not by position_ids"):
        configure(write_definition("mistral", tmp_path))


def test_a_model_that_waits_for_the_device_gets_no_graphs(monkeypatch):
    source = backend.Source("MistralForCausalLM", SMALL | {"model_type": "mistral"})
    assert trace.describe(source, None).capturable
    change_mistrals_mlp(monkeypatch, lambda hidden: hidden * hidden.max().item())
    assert not trace.describe(source, None).capturable


ON_GPU = "--device cuda --max-running-requests 8 --chunked-prefill-size 128 --max-total-tokens 4096"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mistral", "phi3", "phi4", "glm4-moe", "olmo3", "gemma2"])
def test_parity_and_takeover_in_graphs(tmp_path, name):
    """All experts are chosen, so that no rounding changes which are."""
    write_definition(name, tmp_path, num_experts_per_tok=8)
    replica = Replica(config := configure(tmp_path, f"{ON_GPU} --context-length 1024"))
    assert config.executor.cuda_graph_max_bs == 8
    prompts = random_prompts([1, 16, 129, 300, 64], shared=100)
    results = generate_through_a_takeover(replica, None, prompts, 24)
    assert_as_close_as_transformers(tmp_path, "bfloat16", *results)


@pytest.mark.gpu
def test_distilgpt2_on_the_gpu():
    folder, prompts = distilgpt2()
    replica = Replica(config := configure(folder, ON_GPU))
    assert config.executor.cuda_graph_max_bs == 8
    results = generate_through_a_takeover(replica, None, prompts, 24)
    assert_as_close_as_transformers(folder, "bfloat16", *results)
