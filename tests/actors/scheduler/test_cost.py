"""What steps and takeovers cost, in lines of Python run, which no other process can disturb."""

import gc
import sys

import pytest

from bulkhead.actors.scheduler import admission
from bulkhead.actors.scheduler.cache.radix_cache import RadixCache
from bulkhead.messages.base import pack, unpack
from bulkhead.messages.page_key import CacheKey
from bulkhead.messages.steps import Step, StepFinished, Verified
from tests.actors.scheduler.driver import TOKEN, Driver, prompt, request

STEPS = 16


def lines_run(work):
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    earlier = sys.gettrace()
    gc.disable()  # a collection would run other tests' finalisers and Hypothesis's callback
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(earlier)
        gc.enable()
    return lines


def decoding(rows, queued=0, cached_pages=0, window=None):
    pool_tokens = 16 * (cached_pages or 4 * rows)
    limits = {"max_running_requests": rows, "page_size": 16, "prefill_tokens": 16384}
    driver = Driver(pool_tokens, window=window, **limits)
    driver.run(*(request(-id, [id] * 256, 1) for id in range(1, cached_pages // 16 + 1)))
    driver.tell(*(request(id, [id] * (1 + id % 16), 40) for id in range(rows + queued)))
    for _ in range(3):
        driver.finish()
    return driver


def lines_per_row(rows, **load):
    driver = decoding(rows, **load)
    scheduler, [step] = driver.scheduler, driver.steps

    def run():
        nonlocal step
        for _ in range(STEPS):
            scheduler.receive(StepFinished(step.number, pack([TOKEN]) * rows), 0.0)
            [step] = [message for _, message in scheduler.advance(0.0) if type(message) is Step]

    lines = lines_run(run)
    assert step.counts == pack([1]) * rows
    return lines / STEPS / rows


@pytest.mark.parametrize("window", [None, 64])
def test_a_takeover_takes_no_step_for_each_cached_page_before_streams_go_on(window):
    def lines(cached_pages):
        driver = decoding(8, cached_pages=cached_pages, window=window)
        driver.kill_executor()
        driver.promote()
        return lines_run(lambda: driver.scheduler.receive(Verified(b""), 0.0))

    assert lines(2048) == lines(256)


def test_it_grows_no_faster_than_the_rows_and_not_with_the_queue_or_the_tree():
    few = lines_per_row(32)
    assert lines_per_row(320) <= few
    assert lines_per_row(32, queued=2000) == lines_per_row(32, queued=20) < 1.05 * few
    assert lines_per_row(32, cached_pages=2048) == lines_per_row(32, cached_pages=256) < 1.1 * few


def test_lpm_keeps_to_the_work_limit_and_matches_no_page_twice(monkeypatch):
    driver, shared = (
        Driver(8192, policy="lpm", prefill_tokens=64, context_length=2048),
        prompt(10, 200),
    )
    driver.run(request(0, shared, 1))
    driver.tell(request(1, [5] * 2000, 1))  # it takes the whole budget of every step below
    found, match = [], RadixCache.match
    monkeypatch.setattr(admission, "MATCHED_PAGES_PER_STEP", 500)
    monkeypatch.setattr(RadixCache, "match", lambda *args: found.extend(n := match(*args)) or n)
    driver.tell(*(request(id, [*shared, id], 1) for id in range(2, 102)))
    by_step = []
    for _ in range(20):
        by_step.append(len(found))
        found.clear()
        driver.finish()
    assert max(by_step) <= 500 + 50 and sum(by_step) == 100 * 50


def test_lpm_sees_a_prefix_come_and_go_while_a_request_waits():
    driver = Driver(policy="lpm", max_running_requests=1)
    driver.run(request(0, prompt(10, 12), 1))
    driver.tell(request(1, prompt(100, 8), 3))
    waiting = prompt(200, 5), prompt(10, 13), prompt(100, 9)
    driver.tell(*(request(id, tokens, 1) for id, tokens in enumerate(waiting, start=2)))
    driver.finish()
    evicted = driver.cache.tree.match(unpack(pack(prompt(10, 13))), 12, CacheKey())
    assert len(evicted) == 3
    driver.cache.discard(evicted[0])
    assert [id for batch in driver.run() for id in batch] == [1, 1, 4, 2, 3]
