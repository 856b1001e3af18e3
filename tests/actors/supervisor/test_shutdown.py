import pytest

from bulkhead.actors.supervisor.children import State
from bulkhead.actors.supervisor.effects import Exit
from bulkhead.messages.base import Role
from bulkhead.messages.faults import CallsLost, Interrupted, Involved, Resumed
from bulkhead.messages.lifecycle import (
    Drained,
    HandedOver,
    HandOver,
    Ready,
    Restart,
    Shutdown,
    StartRefused,
    Stop,
    TakeOver,
)
from tests.actors.supervisor.driver import SupervisorDriver


def test_a_drain_still_survives_faults_and_ends_when_the_gateway_is_done():
    driver = SupervisorDriver()
    driver.command(Stop())
    driver.crash()
    driver.wait(29)
    assert (driver.status.state, driver.exit, driver.sent(Shutdown)) == ("draining", None, [])
    assert driver.the(Role.EXECUTOR)
    driver.tell(driver.the(Role.GATEWAY), Drained())
    assert driver.exit == Exit()


@pytest.mark.parametrize("asked_twice", [False, True])
def test_a_drain_is_cut_short_and_even_the_last_replies_have_a_limit(asked_twice):
    driver = SupervisorDriver()
    driver.command(Stop())
    if asked_twice:
        driver.command(Stop())
    else:
        driver.wait(30)
    assert (len(driver.sent(Shutdown)), driver.exit) == (1, None)
    driver.wait(2)
    assert driver.exit == Exit()


def test_there_is_nothing_to_drain_before_the_start():
    driver = SupervisorDriver(start=False)
    driver.command(Stop())
    assert driver.exit == Exit()


def test_a_drain_waits_for_a_dead_gateways_successor():
    driver = SupervisorDriver()
    driver.command(Stop())
    driver.reap(driver.the(Role.GATEWAY))
    driver.settle()
    assert driver.exit is None
    driver.tell(driver.the(Role.GATEWAY), Drained())
    assert driver.exit == Exit()


def test_a_refused_first_start_is_not_retried():
    driver = SupervisorDriver(start=False)
    driver.tell(driver.the(Role.STANDBY, State.STARTING), StartRefused("no weights"))
    assert (driver.exit, driver.incidents) == (Exit("executor: no weights"), [])


@pytest.mark.parametrize("role", [Role.GATEWAY, Role.TOKENIZER, Role.SCHEDULER])
def test_a_restart_while_the_model_loads_does_not_end_the_start(role):
    driver = SupervisorDriver(start=False)
    driver.tell(old := driver.the(role, State.STARTING), Ready())
    driver.command(Restart(role))
    if role is Role.GATEWAY:
        driver.tell(old, HandedOver())
    driver.settle()
    assert (driver.killed, driver.exit, driver.status.state) == ([old], None, "ready")


@pytest.mark.parametrize("finishes", [True, False])
def test_a_gateway_makes_way_and_its_deadline_does_not_outlive_it(finishes):
    driver = SupervisorDriver()
    old = driver.the(Role.GATEWAY)
    driver.command(Restart(Role.GATEWAY))
    driver.wait(29)
    assert (driver.sent(HandOver, old), driver.killed) == ([HandOver()], [])
    if finishes:
        driver.tell(old, HandedOver())
    else:
        driver.wait(1)
    driver.settle()
    new = driver.the(Role.GATEWAY)
    assert driver.sent(TakeOver, new) == [TakeOver(old)]
    driver.tell(new, Interrupted(old, [Involved(1, "open", "", 0, 1)]))
    driver.tell(new, CallsLost(old, ["open"]))
    driver.tell(new, Resumed(old, 40.0))
    driver.wait(1000)
    assert (driver.killed, driver.exit) == ([old], None)
    record = driver.incidents[-1]
    told = record.kind, record.requests, record.lost, record.stall_ms
    assert told == ("restart", ["open"], ["open"], 40.0)
    assert driver.supervisor.idle
