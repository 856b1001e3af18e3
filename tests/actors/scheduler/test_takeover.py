import pytest
from msgspec.structs import replace

from bulkhead.messages.base import pack
from bulkhead.messages.faults import BatchShape, Resumed, Verdict
from bulkhead.messages.requests import Cancel
from bulkhead.messages.steps import Verified, Verify
from tests.actors.scheduler.driver import TOKEN, Driver, prompt, request


def decoding(**options):
    """Request 1 has KV for 10 tokens in pages 20, 19 and 18, and two steps in flight."""
    driver = Driver(pool_tokens=80, steps_in_flight=2, **options)
    driver.tell(request(1, prompt(10, 9), 9))
    driver.finish()
    driver.finish()
    return driver


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_request_keeps_every_slot_that_was_reported(prefix_cache):
    driver = decoding(prefix_cache=prefix_cache)
    report = driver.kill_executor()
    held = pack([*prompt(10, 9), TOKEN, -1, -1])
    assert driver.promote() == Verify([pack([20, 19, 18])], pack([0, 4, 8]), held)
    driver.tell(Verified(b""), Verdict(report.dead))
    [admission] = driver.steps[0].admissions
    assert (admission.computed, admission.pages) == (10, [pack([20, 19, 18])])
    assert admission.tokens == pack([*prompt(10, 9), TOKEN, TOKEN])
    assert driver.run() == [{1: 1}] * 7


@pytest.mark.parametrize("order", [1, -1])
def test_nothing_runs_before_both_the_verification_and_the_verdict(order):
    driver = decoding()
    first, second = [Verified(b""), Verdict(driver.kill_executor().dead)][::order]
    driver.promote()
    driver.tell(first)
    assert driver.batches == []
    driver.tell(second)
    assert driver.batches == [{1: 1}] * 2


def test_the_account_names_the_steps_in_flight():
    driver = decoding(dumps="folder")
    report = driver.kill_executor()
    assert [each.name for each in report.requests] == ["r1"]
    assert [(step.number, step.shape) for step in report.steps] == [
        (3, BatchShape(1, 1, 1, 11)),
        (4, BatchShape(1, 1, 1, 12)),
    ]
    assert [step.requests[0].computed for step in report.steps] == [10, 11]
    assert not report.never_served
    driver.promote()
    assert driver.kill_executor().never_served
    assert decoding().kill_executor().steps[0].requests == []


def test_a_bad_page_is_recomputed_with_all_that_follows_and_the_stall_is_reported():
    driver = decoding()
    driver.now = 2.0
    driver.take_over(bad_pages=[19])
    assert driver.batches[0] == {1: 7}
    driver.now = 2.5
    driver.finish()
    assert driver.take(Resumed) == [Resumed(1, 2500.0, recomputed_tokens=6)]


def test_streams_that_were_flowing_lose_their_strikes_before_a_prompt_can_fault_again():
    driver = decoding(prefill_tokens=16)
    driver.tell(request(2, prompt(100, 40)))
    driver.finish()
    first = {each.id: each for each in driver.take_over().requests}
    for _ in range(2):
        assert driver.batches == [{1: 1}, {1: 1}]
        driver.finish()
    assert driver.batches == [{1: 1}, {1: 1, 2: 16}]
    cleared = {each.id: each.reached >= first[each.id].goal for each in driver.take_over().requests}
    assert cleared == {1: True, 2: False}


def test_a_stream_that_must_be_recomputed_does_not_wait_for_the_others_to_end():
    driver = Driver(pool_tokens=80, steps_in_flight=2)
    driver.tell(request(1, prompt(10, 9), 20), request(2, prompt(50, 9), 20))
    driver.finish()
    driver.take_over(bad_pages=[19])
    assert next(n for n, batch in enumerate(driver.run()) if 1 in batch) == 3


def test_the_cache_is_audited_behind_the_streams_and_before_any_admission():
    driver = Driver(pool_tokens=80)
    driver.hit(1, prompt(10, 13))  # caches pages 20, 19 and 18
    driver.tell(request(2, prompt(50, 3), 3))
    driver.finish()
    driver.take_over()
    assert driver.run(request(3, prompt(10, 13), 1)) == [{2: 1}] * 2
    assert sorted(driver.audit(bad_pages=[19])) == [18, 19, 20]
    assert driver.run() == [{3: 9}]


def pass_canary(driver):
    """The canary's seed, which the driver takes for its id, is 0."""
    for expected in [{0: 4}, {0: 1}]:
        assert driver.batches == [expected]
        driver.finish()


def test_the_account_says_whether_the_canary_or_a_suspect_ran_alone():
    driver = Driver()
    driver.tell(request(1, prompt(10, 3), 9))
    assert driver.take_over(isolate=[1]).isolated is None
    assert driver.take_over().isolated == "canary"
    pass_canary(driver)
    assert driver.take_over().isolated == "suspect"
    driver.audit()
    pass_canary(driver)  # again, since there has been another death


@pytest.mark.parametrize("cancelled_before_the_death", [True, False])
def test_a_cancelled_suspect_runs_until_it_has_redone_its_step(cancelled_before_the_death):
    driver = Driver()
    driver.tell(request(1, prompt(10, 3), 9, fingerprint="#1"))
    if cancelled_before_the_death:
        driver.tell(Cancel(1))
    [first] = driver.take_over().requests
    driver.tell(Cancel(1))
    [second] = driver.take_over().requests
    assert (second.id, second.fingerprint, second.reached) == (1, "#1", first.reached)
    assert driver.run() == [{1: 3}]
    assert driver.scheduler.idle


def test_suspects_run_alone_and_one_deep_until_the_lost_work_is_done():
    driver = Driver(steps_in_flight=2)
    driver.tell(*(request(id, prompt(10 * id, 3), 9) for id in (1, 2, 3)))
    driver.finish()
    driver.take_over(isolate=[1, 3])
    pass_canary(driver)
    for expected in [{1: 1}, {1: 1}, {3: 1}, {3: 1}]:
        assert driver.batches == [expected]
        driver.finish()
    assert driver.batches == [{1: 1, 2: 1, 3: 1}] * 2


def test_a_suspect_that_was_being_preempted_is_isolated_all_the_same():
    driver = Driver(pool_tokens=16, prefix_cache=False, steps_in_flight=2)
    driver.tell(request(1, prompt(10, 4), 8), request(2, prompt(20, 4), 8))
    for _ in range(4):
        driver.finish()
    driver.take_over(isolate=[1, 2])
    pass_canary(driver)
    assert driver.batches == [{1: 1}]
    driver.finish()
    assert driver.batches == [{2: 8}]


def test_the_canary_and_the_youngest_suspect_get_pages_from_a_full_pool():
    driver = Driver(pool_tokens=12, prefix_cache=False, steps_in_flight=2)
    driver.tell(request(1, prompt(10, 2), 9), request(2, prompt(20, 3), 9))
    driver.finish()
    driver.take_over(isolate=[2])
    pass_canary(driver)
    assert driver.run()[:2] == [{2: 4}, {2: 1}]  # the canary preempted it
    assert len(driver.tokens(1)) == len(driver.tokens(2)) == 9


def test_recomputation_does_not_undo_a_requests_progress():
    driver = decoding()
    [before] = driver.take_over().requests
    driver.finish()
    driver.finish()
    driver.take_over(bad_pages=[20])
    [after] = driver.kill_executor().requests
    assert before.reached < before.goal <= after.reached < after.goal


def test_a_prefix_hit_is_not_progress():
    driver = Driver(prefill_tokens=4)
    driver.tell(request(1, prompt(10, 13)))
    [before] = driver.take_over().requests
    driver.run(Cancel(1), request(2, prompt(10, 12), 1))
    driver.tell(request(1, prompt(10, 13), attempt=1))
    assert driver.batches == [{1: 1}]
    assert driver.kill_executor().requests[0].reached < before.goal


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_earlier_chunk_does_not_clear_a_prompt_whose_last_was_in_flight(max_tokens):
    driver = Driver(prefill_tokens=4, steps_in_flight=2)
    driver.tell(request(1, prompt(10, 7), max_tokens))
    assert driver.batches == [{1: 4}, {1: 3}]
    [before] = driver.take_over().requests
    driver.finish()
    [after] = driver.kill_executor().requests
    assert before.reached < after.reached < before.goal


def test_a_conviction_ends_the_request_and_its_copies():
    driver = Driver(max_running_requests=1)
    marks = {1: "bad", 2: "good", 3: "bad"}
    driver.tell(*(request(id, prompt(10, 3), 2, fingerprint=mark) for id, mark in marks.items()))
    driver.take_over(incident="inc-9", convicted=[1])
    assert driver.run() == [{2: 3}, {2: 1}]
    for id in (1, 3):
        [output] = driver.outputs[id]
        assert "inc-9" in output.finish.error
    assert driver.scheduler.idle


def test_a_suspect_that_higher_priorities_keep_out_of_the_next_crash_runs_alone():
    """Else a client could crash one executor with each request, and none would get two strikes."""
    driver = Driver(prefill_tokens=8)
    driver.tell(request(1, prompt(10, 8)))
    dead = driver.kill_executor().dead
    driver.promote()
    driver.tell(replace(request(2, prompt(30, 8)), priority=1), Verified(b""), Verdict(dead))
    assert driver.batches == [{2: 8}]
    dead = driver.kill_executor().dead
    driver.promote()
    driver.tell(replace(request(3, prompt(50, 8)), priority=2), Verified(b""), Verdict(dead))
    pass_canary(driver)
    assert driver.batches == [{1: 8}]
