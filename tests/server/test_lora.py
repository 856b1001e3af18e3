"""Adapters on a real server and in an engine: they outlive every actor, and their own folders."""

import json

import pytest

from bulkhead import Engine
from bulkhead.config import lora
from bulkhead.engine.batch_file import open_batch
from bulkhead.gateway.core import models
from bulkhead.gpu.lora.matrices import adaptable_matrices
from tests.adapters import write_without_peft
from tests.server import tiny
from tests.server.harness import AMPLE, ON_CPU, SMALL_POOL
from tests.server.streams import Undisturbed
from tests.server.test_devices import FIRST_START_S


@pytest.fixture
def adapters(checkpoint):
    tiny.write_weights(checkpoint)
    for seed, name in enumerate(["first", "second"]):
        write_without_peft(checkpoint, checkpoint / "adapters" / name, seed)
    return checkpoint / "adapters"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_stream_keeps_its_unloaded_adapter_through_every_death(launch, adapters, device):
    flags = "--model", adapters.parent, *ON_CPU, *AMPLE, *SMALL_POOL, "--device", device
    server = launch(*flags, "--lora-modules", f"first={adapters}/first", patience_s=FIRST_START_S)
    body = {"lora_name": "second", "lora_path": f"{adapters}/second"}
    server.post("/v1/load_lora_adapter", **body).raise_for_status()
    moved = adapters.rename(adapters.with_name("moved"))

    def text(model):
        return server.complete(**tiny.request(1, 8, model=model))["choices"][0]["text"]

    texts = {model: text(model) for model in ("default", "first", "second")}
    assert len(set(texts.values())) == 3
    reference = Undisturbed(server, tiny.request(1, model="second")).run(100)
    server.wait_for_full_strength()
    with server.stream(**reference.body) as stream:
        stream.reach(2)
        server.post("/unload_lora_adapter", lora_name="second").raise_for_status()
        # The executor is last, since a GPU could end the stream before the next standby is warm.
        for role in "scheduler", "gateway", "executor":
            server.wait_for_full_strength()
            with server.recording():
                server.signal(role)
            stream.advance(5)
        stream.close()
        assert text("first") == texts["first"]
        assert server.post("/v1/completions", **reference.body).status_code == 404
        # A fast stream has passed the end of the reference, which must then be run further.
        body["lora_path"] = f"{moved}/second"
        server.post("/v1/load_lora_adapter", **body).raise_for_status()
        reference.check(stream)


def run_batch(engine, folder, *models):
    """Returns each model's response."""
    body = {"prompt": tiny.prompt(1), "max_tokens": 6, "temperature": 0}
    lines = (
        {"custom_id": m, "url": "/v1/completions", "body": body | {"model": m}} for m in models
    )
    (folder / "in").write_text("\n".join(map(json.dumps, lines)))
    with open_batch(folder / "in", folder / "out") as files:
        list(files.run(engine._supervisor))
    results = map(json.loads, (folder / "out").read_text().splitlines())
    replies = {result["custom_id"]: result["response"] for result in results}
    return [replies[model] for model in models]


def test_an_engine_loads_replaces_and_unloads(adapters, monkeypatch):
    monkeypatch.setattr(lora, "read_matrices", adaptable_matrices)
    flags = {"device": "cpu", "standby": 0, "context_length": 64, "state_dir": adapters / "state"}
    with Engine(adapters.parent, lora_paths={"first": adapters / "first"}, **flags) as engine:

        def tokens(*names):
            greedy, prompts = {"temperature": 0, "max_new_tokens": 6}, [tiny.prompt(1)] * len(names)
            results = engine.generate(None, greedy, prompts, lora_path=names, progress=False)
            return [tuple(result["output_ids"]) for result in results]

        engine.load_lora_adapter("mine", adapters / "second")
        base, first, second = tokens(None, "first", "mine")
        assert len({base, first, second}) == 3
        *served, unknown = run_batch(engine, adapters, "default", "first", "mine", "other")
        assert len({reply["body"]["choices"][0]["text"] for reply in served}) == 3
        assert unknown["status_code"] == 404
        engine.load_lora_adapter("mine", adapters / "first", load_inplace=True)
        assert tokens("mine", None) == [first, base]
        with pytest.raises(ValueError, match=r"has no adapter_config\.json"):
            engine.load_lora_adapter("other", adapters)
        monkeypatch.setattr(models, "GRACE_S", 0)
        unstarted = engine.generate("late", lora_path="mine", stream=True)
        for name in "mine", "first":
            engine.unload_lora_adapter(name)
        with pytest.raises(ValueError, match="has been unloaded"):
            next(unstarted)
        with pytest.raises(ValueError, match="there is no model or adapter 'mine'"):
            tokens("mine")
