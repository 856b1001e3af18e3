"""Several ranks against one, through the real scheduler."""

import json
import shutil

import numpy as np
import pytest
import torch

from bulkhead.messages.base import pack, unpack
from bulkhead.messages.faults import Inject
from bulkhead.messages.requests import LogprobOptions, SamplingParams
from bulkhead.messages.steps import NOT_FINITE, Admission, Step
from tests.gpu.families import DEEPSEEK_V3, edit, twin_of, write_family, write_for_ranks
from tests.gpu.oracle import CROWDED, assert_as_close_as_transformers
from tests.gpu.ranks import BOTH, PP2, PP3, TP2, Ranks
from tests.gpu.replica import Replica, configure, random_prompts, tokens_of
from tests.gpu.test_transfers import SMALL, TIERS, converse, host_tokens

pytestmark = pytest.mark.usefixtures("impatient")


def assert_ranks_equal_one(folder, layouts, flags=""):
    prompts, flags = random_prompts([30, 1, 21], shared=16), f"{CROWDED} --dtype float32 {flags}"
    tokens, logits = Replica(configure(folder, flags)).generate(prompts, 3)
    for layout in layouts:
        found = Ranks(configure(folder, f"{flags} {layout}")).generate(prompts, 3)
        assert found[0] == tokens, layout
        torch.testing.assert_close(found[1], logits, atol=2e-4, rtol=0)


def test_a_head_that_differs_only_in_one_ranks_rows_is_tied_on_none(checkpoint, tmp_path):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][0] += 1

    edit(folder := shutil.copytree(checkpoint("qwen2"), tmp_path / "both"), add_head)
    ranks = Ranks(configure(folder, TP2))
    assert not any(each.prepared.memory.tied_head for each in (ranks, *ranks.peers))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gpt-oss-bf16", "--quantization fp8"),
        ("deepseek-v2-lite", "--quantization fp8"),
        ("gpt-oss-bf16", "--load-format dummy"),
        ("deepseek-v3", "--load-format dummy"),
    ],
)
def test_weights_that_are_rounded_or_random_do_not_depend_on_the_split(tmp_path, family, flags):
    assert_ranks_equal_one(write_for_ranks(family, tmp_path), [BOTH], flags)


@pytest.mark.parametrize(
    ("layers", "layout"), [(2, "--tp-size 16"), (61, f"--pp-layer-partition 3,3,{'4,' * 13}3")]
)
def test_a_deepseek_on_sixteen_ranks(tmp_path, layers, layout):
    narrow = {"hidden_size": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
    shape = {"num_hidden_layers": layers, "num_attention_heads": 16, "n_routed_experts": 8}
    write_family("deepseek-v2-lite", tmp_path, vocab_size=8)  # for its tokenizer
    config = DEEPSEEK_V3 | narrow | shape | {"vocab_size": 5003, "moe_intermediate_size": 32}
    del config["num_key_value_heads"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_ranks_equal_one(tmp_path, [layout], "--load-format dummy")


def test_a_pipeline_samples_and_is_preempted_as_one_rank_is(tmp_path):
    prompts = random_prompts([17, 19, 18, 21], shared=4)
    settings = [SamplingParams(14, temperature=1.0, seed=3, presence_penalty=1.0)] * 4
    flags = f"{CROWDED} --dtype float32 --page-size 2 --max-total-tokens 68"
    one = Replica(configure(write_for_ranks("llama-fp8-static", tmp_path), flags))
    ranks = Ranks(configure(tmp_path, f"{flags} {PP3}"))
    expected, found = (each.run(prompts, settings) for each in (one, ranks))
    assert list(map(tokens_of, found)) == list(map(tokens_of, expected))
    assert ranks.admissions > len(prompts), "nothing was preempted"


@pytest.mark.parametrize(
    ("family", "layout"), [("gpt-oss-bf16", PP3), ("deepseek-v2-lite", TP2), ("qwen3-moe", BOTH)]
)
def test_each_rank_restores_its_own_pages_from_the_host(tmp_path, family, layout):
    """gpt-oss's first stage has nothing in the main pool, and its last nothing in the other."""
    talk = {"clients": 3, "rounds": 2, "new_tokens": 26, "reply_tokens": 2}
    expected = converse(Replica(configure(write_for_ranks(family, tmp_path), SMALL)), **talk)
    ranks = Ranks(configure(tmp_path, f"{SMALL} {TIERS} --max-total-tokens 64 {layout}"))
    bad = []
    ranks.after_answer = lambda answer: bad.extend(getattr(answer, "bad_pages", b""))
    histories, logits = converse(ranks, **talk)
    assert histories == expected[0]
    torch.testing.assert_close(logits, expected[1], atol=2e-4, rtol=0)
    assert host_tokens(ranks) > 0 and not bad


def test_ranks_agree_on_the_sizes_of_the_pool_and_the_host_tier(tmp_path):
    flags = "--enable-hierarchical-cache --hicache-size 0.001 --mem-fraction-static 0.01"
    ranks = Ranks(
        configure(write_for_ranks("qwen3-moe", tmp_path), f"{flags} --pp-layer-partition 3,1")
    )
    first, last = ranks.peers[0].prepared.memory, ranks.prepared.memory
    assert (first.pool_tokens, first.host_pages) == (last.pool_tokens, last.host_pages)
    assert first.pool_bytes == pytest.approx(3 * last.pool_bytes, rel=0.01)
    assert first.host_pages == 10**6 // (16 * (3 * 2 * 2 * 128 * 2 + 4))


@pytest.mark.parametrize(
    ("device", "family", "layout"),
    [
        pytest.param("cpu", "gpt-oss", PP2, id="cpu-PP"),
        *(
            pytest.param("cuda", family, layout, id=f"cuda-{family}-{name}", marks=pytest.mark.gpu)
            for family in ("llama-fp8-static", "gpt-oss")
            for name, layout in {"TP": TP2, "PP": PP2}.items()
        ),
    ],
)
def test_two_ranks_with_graphs(two_ranks, tmp_path, family, layout):
    """Short chunks, since longer ones have kernels of their own to compile."""
    write_for_ranks(family, tmp_path, decisive=family == "gpt-oss")
    flags = "--max-running-requests 4 --chunked-prefill-size 16 --max-total-tokens 1024"
    flags += " --fp8-activations never"  # as in the oracle; `test_fp8` has two ranks that round
    ranks, prompts = two_ranks(tmp_path, f"{flags} {layout}"), random_prompts([90, 1, 21])
    outputs, logits = ranks.generate(prompts, [12, 9, 6])

    groups = len(ranks.prepared.runner.pools)

    def three_rows(scored):
        """One token each, which a graph would pad to four."""
        sampling = SamplingParams(1, logprobs=LogprobOptions(0, prompt_from=1) if scored else None)
        tokens, logprobs_from = pack([*prompts[1], 77]), 1 if scored else None
        admissions = [
            Admission(row, tokens, 2, 0, [pack([row + 1])] * groups, sampling, logprobs_from)
            for row in range(3)
        ]
        return ranks.bypass(Step(0, admissions, [], pack(range(3)), pack([1] * 3)))

    found = [
        np.frombuffer(each.logprobs.values, np.float32)[0] for each in three_rows(True).logprobs
    ]
    assert found == pytest.approx([float(logits[1][0].log_softmax(0)[77])] * 3, abs=0.1)
    ranks.tell(0, Inject("nan"))
    for spoilt in [True, False, False], [False] * 3:
        assert [token == NOT_FINITE for token in unpack(three_rows(False).tokens)] == spoilt
    assert_as_close_as_transformers(twin_of(tmp_path), "bfloat16", prompts, outputs, logits)
