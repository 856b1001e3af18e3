import fcntl
import itertools
import os
import shutil
import socket
import threading
from contextlib import closing
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio
from msgspec.structs import replace

from bulkhead.actors.node.processes import (
    MODULES,
    STORAGE_EXIT_WAIT_S,
    Processes,
    private_directory,
)
from bulkhead.memfd import memfd_create
from bulkhead.messages.base import Role
from bulkhead.messages.config import Fallback, SpeculationConfig
from bulkhead.messages.model import DraftSpec
from bulkhead.messages.nodes import Spawn
from bulkhead.messages.parallelism import Parallelism
from bulkhead.testing import make_config
from bulkhead.testing.stage import TIMEOUT_S
from tests.actors.supervisor.driver import MEMORY

NAMES = ["weights", "pool", "host"]


@pytest.fixture
def children(monkeypatch):
    """In place of processes: an executor that makes the memory, and others that never exit."""
    started = []

    def spawn_and_start(processes, order):
        spawn(processes, order)
        ordered = processes._children[order.epoch]
        launch, given = ordered.launch, ordered.descriptors
        started.append(child := SimpleNamespace(config=launch.config))
        child.files = [os.readlink(f"/proc/self/fd/{each}") for each in given]
        child.inodes = [os.fstat(each).st_ino for each in given]
        if launch.memory is None:
            child.gate = os.fdopen(os.dup(launch.gate), "rb")
            made = [memfd_create(name) for name in NAMES]
            child.made = [os.fstat(each).st_ino for each in made]
            with socket.socket(fileno=os.dup(given[0])) as supervisor:
                socket.send_fds(supervisor, [b"."], made)
            for each in made:
                os.close(each)
        ordered.close_descriptors()

    spawn = Processes.spawn
    monkeypatch.setattr(Processes, "spawn", spawn_and_start)
    return started


@pytest.mark.parametrize(
    ("role", "tiers", "names"),
    [
        (Role.STANDBY, True, NAMES),
        (Role.STANDBY, False, NAMES[:2]),
        (Role.STORAGE, True, ["host"]),
        (Role.CACHE_CONTROLLER, True, []),
    ],
)
def test_each_gets_the_descriptors_that_it_needs(role, tiers, names, children, tmp_path):
    config = make_config(tiers={}, supervisor={"state_dir": str(tmp_path)})
    with closing(Processes(str(tmp_path), None)) as processes:
        processes.spawn(Spawn(Role.STANDBY, 1, config))
        given = config if tiers else config.without(Fallback.CACHE_TIERS)
        processes.spawn(Spawn(role, 2, given, MEMORY))
    assert children[-1].files == [f"/memfd:{name} (deleted)" for name in names]


def test_an_exit_waits_only_briefly_for_storage(children, monkeypatch, tmp_path):
    waits = {}
    monkeypatch.setattr("bulkhead.actors.node.processes._reap", waits.__setitem__)
    monkeypatch.setattr(Processes, "kill", lambda *_: None)
    config = make_config(tiers={}, supervisor={"state_dir": str(tmp_path)})
    with closing(Processes(str(tmp_path), None)) as processes:
        processes.spawn(Spawn(Role.STANDBY, 1, config))
        processes.spawn(Spawn(Role.STORAGE, 2, config, MEMORY))
        for epoch, child in processes._children.items():
            child.pid = epoch
    assert waits[1] > waits[2] == STORAGE_EXIT_WAIT_S


async def test_an_exit_is_noticed_however_many_children_are_being_waited_for(monkeypatch, tmp_path):
    monkeypatch.setitem(MODULES, Role.SCHEDULER, "string")  # which exits at once
    threads = trio.to_thread.current_default_thread_limiter()
    for other in range(threads.total_tokens):
        threads.acquire_on_behalf_of_nowait(other)
    with closing(Processes(str(tmp_path), None)) as processes, trio.fail_after(TIMEOUT_S):
        processes.spawn(Spawn(Role.SCHEDULER, 1, make_config()))
        await processes.start(1)
        assert await processes.wait(1) == 0


def test_memory_is_freed_in_the_background_and_its_successor_waits(children, monkeypatch, tmp_path):
    def slow_close(descriptor):
        if os.fstat(descriptor).st_ino in first.made:
            assert freed.wait(TIMEOUT_S)
        close(descriptor)

    config = make_config(supervisor={"state_dir": str(tmp_path)})
    close, freed = os.close, threading.Event()
    with closing(Processes(str(tmp_path), None)) as processes:
        processes.spawn(Spawn(Role.STANDBY, 1, config))
        processes.spawn(Spawn(Role.STANDBY, 2, config, MEMORY))
        first = children[0]
        monkeypatch.setattr(os, "close", slow_close)
        processes.spawn(Spawn(Role.STANDBY, 3, config))
        assert wait([children[-1].gate], 0) == []
        freed.set()
        assert children[-1].gate.read() == b""


def test_memory_is_held_for_each_rank_and_released_by_replica(children, tmp_path):
    config = make_config(tiers={}, supervisor={"state_dir": str(tmp_path)})
    config = replace(config, parallelism=Parallelism(tp_size=2, replicas=2))
    epochs = itertools.count(1)

    def spawn(role, replica, rank, memory=MEMORY):
        own = replace(config, replica=replica, rank=rank)
        processes.spawn(Spawn(role, next(epochs), own, memory))
        return children[-1]

    with closing(Processes(str(tmp_path), None)) as processes:
        owners = list(itertools.product([0, 1], [0, 1]))
        made = {owner: spawn(Role.STANDBY, *owner, None).made for owner in owners}
        assert {owner: spawn(Role.STANDBY, *owner).inodes for owner in owners} == made
        assert spawn(Role.STORAGE, 1, 0).inodes == [made[1, 0][2], made[1, 1][2]]
        processes.release(1)
        assert spawn(Role.STANDBY, 0, 1).inodes == made[0, 1]
        with pytest.raises(OSError, match="no memory is held for rank 1"):
            spawn(Role.STANDBY, 1, 1)


def test_later_processes_read_the_tokenizer_that_the_first_one_did(children, tmp_path):
    checkpoint, names = tmp_path / "model", ["tokenizer.json", "additional_chat_templates/a.jinja"]
    (checkpoint / "additional_chat_templates").mkdir(parents=True)
    for name in names:
        (checkpoint / name).write_text("first")
    config = make_config(tokenizer={"folder": str(checkpoint)})
    with closing(Processes(str(tmp_path), None)) as processes:
        processes.spawn(Spawn(Role.TOKENIZER, 1, config, MEMORY))
        (checkpoint / names[0]).write_text("edited")
        (checkpoint / names[1]).unlink()
        (checkpoint / "chat_template.jinja").write_text("added")
        processes.spawn(Spawn(Role.TOKENIZER, 2, config, MEMORY))
    held = Path(children[-1].config.tokenizer.folder)
    found = {str(path.relative_to(held)): path.read_text() for path in held.rglob("*.*")}
    assert found == dict.fromkeys(names, "first")


def test_a_reload_reads_the_weights_that_were_there_at_the_start(children, tmp_path):
    target, draft = folders = [tmp_path / "target", tmp_path / "draft"]
    for folder in folders:
        folder.mkdir()
        (folder / "model.safetensors").write_text(folder.name)
    config = make_config(model={"folder": str(target)}, executor={"dummy_weights": False})
    model = replace(config.model, folder=str(draft))
    spec = DraftSpec(model=model, target_layer_ids=(0,), mask_token_id=1)
    config = replace(config, speculation=SpeculationConfig(draft=spec))
    with closing(Processes(str(tmp_path), None)) as processes:
        processes.spawn(Spawn(Role.STANDBY, 1, config, None))
        shutil.rmtree(draft)
        (target / "new").write_text("another model")
        (target / "new").rename(target / "model.safetensors")
        processes.spawn(Spawn(Role.STANDBY, 2, config, None))
        first, second = (child.config for child in children)
        assert (first.model, first.draft) == (config.model, config.draft)
        assert Path(second.model.folder, "model.safetensors").read_text() == "target"
        assert Path(second.draft.model.folder, "model.safetensors").read_text() == "draft"


def test_the_private_directory_is_locked_against_cleaners_of_old_files():
    with private_directory() as directory:
        descriptor = os.open(directory, os.O_RDONLY)
        with pytest.raises(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(descriptor)
