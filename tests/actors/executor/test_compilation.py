"""Which starts compile ahead. A script that records its input stands for the child."""

import msgspec
import pytest
from msgspec.structs import replace

from bulkhead.actors.executor import compilation
from bulkhead.actors.executor.compilation import compile_every_rank, compile_on_first_start
from bulkhead.messages.config import DeviceConfig, Fallback
from bulkhead.messages.parallelism import Parallelism
from bulkhead.testing import make_config

ON_GPU = {"device": "cuda", "attention_backend": "flashinfer", "cuda_graph_max_bs": 2}


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Returns the ranks that each child was given. Every child fails."""
    (record := tmp_path / "record").touch()
    script = 'cat >> "$0"; echo >> "$0"; exit 3'
    monkeypatch.setattr(compilation, "PRECOMPILE", ("sh", "-c", script, record))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    decode = msgspec.json.Decoder(list[DeviceConfig]).decode_lines
    return lambda: [[each.rank for each in ranks] for ranks in decode(record.read_bytes())]


def test_only_a_models_first_start_on_a_gpu_compiles_ahead(compiled, caplog):
    compile_on_first_start(make_config())
    assert not compiled()
    compile_on_first_start(config := make_config(executor=ON_GPU))
    assert compiled() == [[0]] and "ended with status 3" in caplog.text

    moved = replace(config, model=replace(config.model, folder="elsewhere"))
    reloaded = replace(config, executor=replace(config.executor, max_total_tokens=64))
    for recovery in config, moved, reloaded, *map(config.without, Fallback):
        compile_on_first_start(recovery)
    assert compiled() == [[0]]
    compile_on_first_start(make_config(executor=ON_GPU, model={"num_hidden_layers": 3}))
    assert compiled() == [[0], [0]]


def test_each_rank_compiles_its_own_kernels_unless_warm_has(compiled):
    config = replace(make_config(executor=ON_GPU), parallelism=Parallelism(tp_size=2))
    compile_on_first_start(replace(config, rank=1))
    assert compile_every_rank(config) == 3
    compile_on_first_start(config)
    assert compiled() == [[1], [0, 1]]
