"""Each of these is a mistake that someone could make, and the simulation must object to it."""

import re

import pytest
from msgspec.structs import replace

from bulkhead.actors.roster import Roster
from bulkhead.actors.scheduler import core
from bulkhead.actors.scheduler.audit import CacheAudit
from bulkhead.actors.scheduler.pages import Pages
from bulkhead.actors.scheduler.planner import Planner
from bulkhead.actors.scheduler.request import Phase
from bulkhead.actors.scheduler.seating import Seating
from bulkhead.actors.supervisor.core import Supervisor
from bulkhead.actors.tokenizer.router import Router
from bulkhead.messages.faults import Faulted
from bulkhead.messages.steps import Verify
from bulkhead.testing import SimulationFailed, simulate


def wrap(monkeypatch, owner, method, wrapper):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: wrapper(original, *arguments))


def free_a_preempted_request_before_its_step_reports(monkeypatch):
    def settle(original, planner, request):
        if request.phase is Phase.YIELDING:
            request.planned = request.computed
        original(planner, request)

    wrap(monkeypatch, Seating, "settle", settle)


def forget_to_tell_the_executor_of_a_moved_page(monkeypatch):
    def progress(original, planner, request, *arguments):
        sent = request.pages_sent
        original(planner, request, *arguments)
        request.pages_sent = sent

    wrap(monkeypatch, Planner, "_progress", progress)


def leak_displaced_pages(monkeypatch):
    monkeypatch.setattr(Pages, "release_displaced", lambda *_: None)


def skip_verification(monkeypatch):
    monkeypatch.setattr(core, "running_pages", lambda *_: Verify(b"", b"", b""))


def trust_the_cache_after_a_takeover(monkeypatch):
    wrap(monkeypatch, CacheAudit, "answered", lambda original, audit, _: original(audit, []))


def accept_a_stale_attempt(monkeypatch):
    def decode(original, router, outputs):
        attempts = {id: request.attempt for id, request in router._requests.items()}
        return original(router, [replace(o, attempt=attempts.get(o.id, 0)) for o in outputs])

    wrap(monkeypatch, Router, "_decode", decode)


def accept_a_stale_epoch(monkeypatch):
    def admit(original, roster, sender, message):
        return [message] if sender in roster._retired else original(roster, sender, message)

    wrap(monkeypatch, Roster, "admit", admit)


def take_any_fault_for_a_fence(monkeypatch):
    def receive(original, supervisor, sender, message, now):
        fenced = replace(message, fenced=True) if isinstance(message, Faulted) else message
        original(supervisor, sender, fenced, now)

    wrap(monkeypatch, Supervisor, "receive", receive)


def ignore_the_order_to_isolate(monkeypatch):
    def obey(original, scheduler, verdict):
        return original(scheduler, replace(verdict, isolate=[]))

    wrap(monkeypatch, core.Scheduler, "_obey", obey)


@pytest.mark.parametrize(
    ("plant", "objection"),
    [
        (free_a_preempted_request_before_its_step_reports, "wrong tokens|a row|nothing to compute"),
        (forget_to_tell_the_executor_of_a_moved_page, "wrong tokens"),
        (leak_displaced_pages, "pages are not conserved"),
        (skip_verification, "wrong tokens"),
        (trust_the_cache_after_a_takeover, "wrong tokens"),
        (accept_a_stale_attempt, r"Output\(.*\) after \d+"),
        (accept_a_stale_epoch, "steps finish in the order|pop from an empty deque"),
        (take_any_fault_for_a_fence, "two executors can write"),
        (ignore_the_order_to_isolate, r"killed \d+ executors"),
    ],
)
def test_the_simulation_catches(plant, objection, monkeypatch):
    plant(monkeypatch)
    for seed in range(1500):
        try:
            simulate(seed)
        except SimulationFailed as failure:
            assert str(failure).startswith(f"seed {seed}: ")
            if re.search(objection, str(failure)):
                return
    pytest.fail("no seed objected")
