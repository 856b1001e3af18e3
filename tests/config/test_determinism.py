"""What `--enable-deterministic-inference` chooses, and what it refuses."""

import sys

import pytest

from bulkhead.config.resolve import resolve_flags
from bulkhead.gpu.models.transformers_backend import config as backend
from bulkhead.gpu.models.transformers_backend import trace
from bulkhead.kernels.cpu import library
from bulkhead.messages.config import Fallback, StartError
from tests.config.conftest import H100, T4
from tests.gpu.families import write_family

FLAG = "--enable-deterministic-inference"


def test_a_gpu_takes_triton_and_keeps_activations_in_16_bits(serve, equip):
    equip(H100)
    usual, own = (serve(f"--quantization fp8 {flag}").executor for flag in ("", FLAG))
    assert (usual.attention_backend, usual.fp8_activations) == ("flashinfer", "where-faster")
    assert (own.attention_backend, own.fp8_activations) == ("triton", "never")
    assert own.deterministic and not usual.deterministic


def test_each_kind_of_processor_has_bits_of_its_own(serve, equip, monkeypatch):
    platforms = set()
    for gpus, features in ([H100], {"avx"}), ([T4], {"avx"}), ([], {"avx"}), ([], {"avx512f"}):
        equip(*gpus)
        monkeypatch.setattr(library, "processor_features", features.copy)
        platforms.add(serve(FLAG).executor.invariant_on)
    assert len(platforms) == 4


def test_each_c_compiler_has_bits_of_its_own(serve, monkeypatch):
    usual = serve(FLAG).executor.invariant_on
    monkeypatch.setattr(library, "compiler", lambda: [sys.executable])
    monkeypatch.setattr(library, "toolchain", library.toolchain.__wrapped__)
    assert serve(FLAG).executor.invariant_on != usual


def test_the_c_kernels_are_never_given_up(serve, monkeypatch):
    assert Fallback.ATTENTION_BACKEND in serve().fallbacks()
    assert Fallback.ATTENTION_BACKEND not in serve(FLAG).fallbacks()
    monkeypatch.setattr(library, "has_compiler", lambda: False)
    with pytest.raises(StartError, match=f"{FLAG} does not work with a CPU that has no GCC"):
        serve(FLAG)


@pytest.mark.parametrize(
    ("gpus", "flags"),
    [
        ([H100], "--attention-backend flashinfer"),
        ([H100], "--attention-backend fa3"),
        ([H100], "--fp8-activations always"),
        ([], "--attention-backend torch"),
        ([], "--dtype float16"),
        ([], "--kv-cache-dtype fp8_e4m3"),
    ],
)
def test_flags_that_it_cannot_hold_with_are_named(serve, equip, gpus, flags):
    equip(*gpus)
    with pytest.raises(StartError, match=f"{FLAG} does not work with {flags}"):
        serve(f"{FLAG} {flags}")


@pytest.mark.parametrize(
    ("family", "flags", "why"),
    [
        ("qwen3.5", "", "Qwen3_5ForCausalLM: its recurrent layers"),
        ("qwen2-tied", "--is-embedding", "embeds or scores"),
        ("qwen2-tied", "--model-impl transformers", "transformers' definition of Qwen2"),
    ],
)
def test_models_that_it_cannot_hold_for_are_named(tmp_path, monkeypatch, family, flags, why):
    monkeypatch.setattr(backend, "describe", trace.describe)
    words = ["--model-path", str(write_family(family, tmp_path)), FLAG, *flags.split()]
    with pytest.raises(StartError, match=f"{FLAG} does not work with .*{why}"):
        resolve_flags(words)
