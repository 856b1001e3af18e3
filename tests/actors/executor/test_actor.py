"""The executor against a scripted supervisor and scheduler."""

import gc
import os
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import asynccontextmanager

import pytest
import torch
import trio
from msgspec.structs import replace

from bulkhead.actors.executor.actor import EXECUTOR
from bulkhead.actors.executor.threads import PinnedThread, outcome
from bulkhead.gpu.distributed.collectives import Collectives, open_store
from bulkhead.gpu.runner.checks import BadBatch
from bulkhead.gpu.runner.runner import ModelRunner
from bulkhead.gpu.runner.staging import Download
from bulkhead.gpu.runner.startup import Startup
from bulkhead.gpu.sampler.output import SamplerOutput
from bulkhead.messages.base import Role, pack, unpack
from bulkhead.messages.faults import Faulted, FaultKind, Inject
from bulkhead.messages.lifecycle import Hurry, PeerUp, Promote, Ready, StartRefused
from bulkhead.messages.parallelism import Parallelism
from bulkhead.messages.requests import SamplingParams
from bulkhead.messages.steps import (
    NOT_FINITE,
    Admission,
    Scrub,
    Scrubbed,
    Step,
    StepFinished,
    Verified,
    Verify,
)
from bulkhead.messages.tiers import DamageFound
from bulkhead.testing import make_config, run_actor
from tests.server.harness import until

PROMPT = [10, 11, 12, 13, 14, 15]
PAGES = [7, 3, 5]
ON_GPU = {
    "device": "cuda",
    "dtype": "bfloat16",
    "attention_backend": "triton",
    "cuda_graph_max_bs": 2,
}


def first_step(tokens=PROMPT, computed=0, number=1):
    admission = Admission(2, pack(tokens), len(PROMPT), computed, [pack(PAGES)], SamplingParams(9))
    return Step(number, [admission], [], pack([2]), pack([len(tokens) - computed]))


def decode(number):
    return Step(number, [], [], pack([2]), pack([1]))


async def tokens_of(scheduler, *steps):
    scheduler.send(*steps)
    results = [await scheduler.expect(StepFinished) for _ in steps]
    assert [result.number for result in results] == [step.number for step in steps]
    return [token for result in results for token in unpack(result.tokens)]


@asynccontextmanager
async def promoted(config=None, held=None):
    """Yields the stage, the scheduler, and the held memory as `held` takes it."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        options = held or {"descriptors": (os.dup(theirs.fileno()),)}
        async with run_actor(EXECUTOR, config or make_config(), **options) as stage:
            memory = (await stage.supervisor.expect(Ready)).memory
            if held is None:
                held = {"descriptors": tuple(socket.recv_fds(ours, 1, 2)[1]), "memory": memory}
            stage.supervisor.send(Promote())
            yield stage, stage.add_peer(Role.SCHEDULER), held


@pytest.mark.parametrize("executor", [{}, pytest.param(ON_GPU, marks=pytest.mark.gpu)])
async def test_a_successor_verifies_the_kv_and_goes_on_from_it(executor):
    config = make_config(executor=executor)
    async with promoted(config) as (_, scheduler, held):
        expected = await tokens_of(scheduler, first_step(), *map(decode, range(2, 6)))
    assert len(set(expected)) > 1
    async with promoted(config, held) as (_, scheduler, _):
        known = PROMPT + expected[:1]
        scheduler.send(Verify([pack(PAGES[:2])], pack([0, 4]), pack([*known, -1])))
        assert (await scheduler.expect(Verified)).bad_pages == b""
        resumed = first_step(known + expected[1:2], computed=7)
        assert await tokens_of(scheduler, resumed, decode(2), decode(3)) == expected[2:]


@pytest.mark.parametrize("timed", [True, False])
async def test_a_successor_is_hurried_only_if_it_is_given_the_step_times(timed, monkeypatch):
    async with promoted() as (_, scheduler, held):
        expected = await tokens_of(scheduler, first_step(), decode(2))
    first, attach = held["memory"].step_times, Startup.attach

    def attach_once_told(*arguments, hurried):
        until(hurried, "the message")
        return attach(*arguments, hurried=hurried)

    monkeypatch.setattr(Startup, "attach", attach_once_told)
    held["memory"] = replace(held["memory"], step_times=first if timed else None)
    async with run_actor(EXECUTOR, make_config(), **held) as stage:
        stage.supervisor.send(Hurry())
        times = (await stage.supervisor.expect(Ready)).memory.step_times
        assert times is not None and (times == first) == timed
        stage.supervisor.send(Hurry(), Promote())
        assert await tokens_of(stage.add_peer(Role.SCHEDULER), first_step(), decode(2)) == expected


async def test_a_page_fails_on_other_bytes_tokens_or_positions():
    async with promoted() as (_, scheduler, held):
        await tokens_of(scheduler, first_step())

        async def bad_pages(pages=(7, 3), positions=(0, 4), tokens=(*PROMPT, -1, -1)):
            scheduler.send(Verify([pack(pages)], pack(positions), pack(tokens)))
            return list(unpack((await scheduler.expect(Verified)).bad_pages))

        assert await bad_pages() == []
        assert await bad_pages(tokens=[10, 11, 12, 99, 14, 15, -1, -1]) == [7]
        assert await bad_pages(tokens=[*PROMPT, 0, -1]) == [3]
        assert await bad_pages(positions=[0, 8]) == [3]
        assert await bad_pages(pages=[8, 3]) == [8]
        model, slot = make_config().model, 3 * 4 + 1
        os.pwrite(
            held["descriptors"][1],
            b"ab",
            slot * model.head_shapes[0].num_key_value_heads * model.head_shapes[0].head_dim * 4,
        )
        assert await bad_pages() == [3]


async def test_the_supervisor_hears_of_damage_too_in_case_the_scheduler_dies():
    async with promoted() as (stage, scheduler, _):
        await tokens_of(scheduler, first_step())
        wrong = Verify([pack(PAGES[:2])], pack([0, 4]), pack([*PROMPT[:-1], 99, -1, -1]))
        scheduler.send(Scrub(0, wrong))
        assert (await scheduler.expect(Scrubbed)).bad_indices == pack([1])
        await stage.supervisor.expect(DamageFound)


async def test_a_new_scheduler_hears_nothing_of_the_old_ones_steps():
    async with promoted() as (stage, old, _):
        old.send(first_step(), decode(2), decode(3))
        await old.expect(StepFinished)
        stage.retire(old)
        new = stage.add_peer(Role.SCHEDULER)
        new.send(Verify([b""], b"", b""))
        await new.expect(Verified)
        assert new.unread == []


async def test_a_bad_step_is_reported_and_never_launched():
    async with promoted() as (stage, scheduler, _):
        scheduler.send(first_step([*PROMPT[:-1], 512], number=41))
        fault = await stage.supervisor.expect(Faulted)
    assert (fault.kind, fault.step, fault.fenced) == (FaultKind.BAD_BATCH, 41, False)
    assert fault.error == "BadBatch: token 512 is outside [0, 512)"


@pytest.mark.parametrize("kind", ["out_of_memory", "exception", "hang"])
async def test_a_fault_is_reported_by_its_kind(kind):
    async with promoted(make_config(supervisor={"watchdog_timeout_s": 1})) as (stage, _, _):
        stage.supervisor.send(Inject(kind))
        fault = await stage.supervisor.expect(Faulted)
    assert fault.kind == kind
    assert "injection.py" in fault.traceback


async def test_a_compilation_while_serving_is_logged(monkeypatch, caplog):
    logged, forward = threading.Event(), ModelRunner.forward

    def compile_first(*arguments):
        eval(compile("wait(60)", "triton/compiler/compiler.py", "eval"), {"wait": logged.wait})
        return forward(*arguments)

    async with promoted() as (_, scheduler, _):
        monkeypatch.setattr(caplog.handler, "flush", logged.set)
        monkeypatch.setattr(ModelRunner, "forward", compile_first)
        await tokens_of(scheduler, first_step())
    assert "for the compilation of a kernel in actors/executor/worker.py:_step" in caplog.text


async def test_a_slow_start_says_what_it_is_doing(monkeypatch, caplog):
    said, forward = "compiling or importing in gpu/runner/warmup.py:_time", ModelRunner.forward

    def compile_first(*arguments):
        wait = {"wait": lambda: until(lambda: said in caplog.text, "the report")}
        eval(compile("wait()", "flashinfer/jit/core.py", "eval"), wait)
        return forward(*arguments)

    caplog.set_level("INFO", "bulkhead")
    monkeypatch.setattr("bulkhead.actors.executor.actor.START_REPORT_INTERVAL_S", 0.05)
    monkeypatch.setattr(ModelRunner, "forward", compile_first)
    async with promoted():
        assert said in caplog.text


@pytest.mark.parametrize(
    "where", [(ModelRunner, "forward"), (SamplerOutput, "wait")], ids=["launch", "wait"]
)
async def test_a_failed_executor_frees_no_download(monkeypatch, where):
    """On a GPU they are pinned, and freeing one after a fault would abort the process."""
    downloads, start = [], Download.start

    def start_and_watch(tensor):
        downloads.append(weakref.ref(host := tensor.clone()))
        return start(host)

    def fail(*_):
        half_done = Download.start(torch.zeros(1))
        raise RuntimeError(half_done)

    async with promoted() as (stage, scheduler, _):
        monkeypatch.setattr(Download, "start", start_and_watch)
        await tokens_of(scheduler, first_step())
        monkeypatch.setattr(*where, fail)
        scheduler.send(decode(2))
        await stage.supervisor.expect(Faulted)
    del stage, scheduler
    gc.unfreeze()
    gc.collect()
    assert len(downloads) >= 2 and all(each() is not None for each in downloads)


@pytest.mark.parametrize("peer", ["gone", "stuck"])
async def test_a_rank_that_another_fails_reports_the_collective(monkeypatch, peer):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)  # it would outlast the test
    patience = {"watchdog_timeout_s": 1 if peer == "stuck" else 300}
    config = make_config(parallelism=Parallelism(tp_size=2), supervisor=patience)
    (store, place), (ours, theirs) = open_store("127.0.0.1"), socket.socketpair()

    def start_the_first_rank():
        group = Collectives(config, store, place.host)
        Startup(config, join=lambda: group).load()
        return group

    with ours, theirs:
        descriptors = (os.dup(theirs.fileno()),)
        async with run_actor(EXECUTOR, replace(config, rank=1), descriptors=descriptors) as stage:
            stage.supervisor.send(place)
            group = await trio.to_thread.run_sync(start_the_first_rank)
            await stage.supervisor.expect(Ready)
            stage.supervisor.send(Promote())
            if peer == "gone":
                group._tp_group = None  # which closes its sockets
            stage.add_peer(Role.SCHEDULER).send(first_step(number=5))
            fault = await stage.supervisor.expect(Faulted)
    group._tp_group = None
    assert (fault.kind, fault.step) == (FaultKind.COLLECTIVE, 5)
    assert ("PeerLost" if peer == "gone" else "outlasted") in fault.error


async def test_nothing_is_launched_after_a_step_that_failed():
    def fail():
        raise BadBatch("the first")

    calls = []
    with PinnedThread("launcher") as thread:
        futures = thread.submit(fail), thread.submit(lambda: calls.append("the second"))
        for future in futures:
            with pytest.raises(BadBatch, match="the first"):
                await outcome(future)
    assert not calls


async def test_logits_that_are_not_finite_give_no_token():
    async with promoted() as (stage, scheduler, _):
        late = stage.add_peer(Role.SCHEDULER, introduce=False)
        stage.retire(scheduler)
        # Its steps are held until it is introduced, which puts them behind the injection.
        stage.supervisor.send(Inject("nan"), PeerUp(Role.SCHEDULER, late.epoch))
        spoilt, sound = await tokens_of(late, first_step(), decode(2))
    assert spoilt == NOT_FINITE != sound


async def test_a_folder_without_weights_is_refused(tmp_path):
    config = make_config(model={"folder": str(tmp_path)}, executor={"dummy_weights": False})
    async with run_actor(EXECUTOR, config) as stage:
        assert "has no .safetensors file" in (await stage.supervisor.expect(StartRefused)).reason


def test_a_standby_cannot_write_to_held_memory():
    program = """
import os, resource
from bulkhead.gpu.runner.startup import Startup
from bulkhead.testing import make_config
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
prepared = Startup(make_config()).load()
for data in prepared.weights.data, prepared.pool.data:
    print(int(data[0]) >= 0, flush=True)
    if os.fork() == 0:
        data[0] = 1
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"True\n-11\n" * 2
