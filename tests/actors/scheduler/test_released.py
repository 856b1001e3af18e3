"""The check of pages that are given up before the scrubber's pass reaches them."""

import math

import pytest

from bulkhead.actors.scheduler.cache.group import RECENT_SHARE
from bulkhead.actors.scheduler.scrubber import BURST_S, LEAST_COST_S
from bulkhead.messages.base import pack, unpack
from bulkhead.messages.faults import DamageSeen
from bulkhead.messages.steps import Scrub, Scrubbed
from tests.actors.scheduler.driver import Driver, prompt, request

SHARE = 0.004


def between_passes(pages=1, window=None):
    """A scheduler with a pool of so many pages, whose next pass is never due."""
    driver = Driver(pool_tokens=4 * pages, scrub_share=SHARE, window=window)
    [first] = driver.take(Scrub)
    driver.tell(Scrubbed(first.ticket, b"", 0.0))
    driver.scheduler.scrubber.resting, driver.scheduler.scrubber.due_at = False, math.inf
    return driver


def test_damage_to_a_finished_requests_last_page_names_that_request():
    driver = between_passes()
    driver.run(request(1, prompt(10, 2), 2))
    assert not driver.take(Scrub)
    driver.tell(request(2, prompt(20, 2), 2))
    [scrub] = driver.take(Scrub)
    assert unpack(scrub.pages.tokens).tolist() == [10, 11, 7, -1]
    driver.tell(Scrubbed(scrub.ticket, pack([0]), 0.0))
    while scrubs := driver.take(Scrub):
        driver.tell(Scrubbed(scrubs[0].ticket, b"", 0.0))
    assert driver.take(DamageSeen) == [DamageSeen(1, ["r1"], 0)]


def test_checks_out_of_turn_keep_to_their_share_and_the_rest_are_counted():
    driver, checks, busy_s, requests = between_passes(), 0, 2 * LEAST_COST_S, 500
    for id in range(requests):
        driver.now += 0.02
        driver.run(request(id, prompt(id, 2), 1))
        for scrub in driver.take(Scrub):
            checks += 1
            driver.tell(Scrubbed(scrub.ticket, b"", busy_s))
    assert SHARE * driver.now <= checks * busy_s <= SHARE * (driver.now + BURST_S) + busy_s
    assert checks + driver.stats.unchecked_pages == requests - 1


def test_a_pass_waits_for_the_released_pages_that_went_just_before_their_turn():
    driver = between_passes(pages=2)
    driver.run(request(1, prompt(10, 5), 2))
    driver.scheduler.scrubber.due_at, passes = 0, driver.stats.scrub_passes
    driver.tell()
    driver.tell(request(2, prompt(20, 5), 2))
    cached, released = driver.take(Scrub)
    driver.tell(Scrubbed(cached.ticket, b"", 0.0))
    assert driver.stats.scrub_passes == passes
    driver.tell(Scrubbed(released.ticket, b"", 0.0))
    assert driver.stats.scrub_passes == passes + 1


@pytest.mark.parametrize("had_its_turn", [False, True])
def test_an_evicted_page_is_checked_unless_it_has_been_since_its_last_use(had_its_turn):
    driver = between_passes(pages=2)
    driver.run(request(1, prompt(10, 5), 1))
    if had_its_turn:
        driver.scheduler.scrubber.due_at = 0
        driver.tell()
        driver.take(Scrub)
    driver.tell(request(2, prompt(20, 5), 1))
    [scrub] = driver.take(Scrub)
    assert (pack(prompt(10, 4)) in scrub.pages.tokens) != had_its_turn


def test_a_prefix_hit_on_released_pages_costs_no_check():
    driver = between_passes(pages=64, window=8)
    driver.run(request(1, prompt(10, 13), 1))
    assert driver.scheduler.admission.released
    assert driver.hit(2, prompt(10, 13)) == 12
    assert not driver.take(Scrub) and not driver.stats.unchecked_pages


def test_a_full_cache_takes_no_check_for_each_request():
    """Each request evicts an old page and releases its last one, 50 times a second."""
    driver, checks = between_passes(pages=1024), 0
    driver.run(*(request(id, [id % 100 + 10, id // 100 + 10] * 16, 1) for id in range(140)))
    assert driver.stats.evicted_pages
    driver.take(Scrub)
    for id in range(140, 640):
        driver.now += 0.02
        driver.run(request(id, [id % 100 + 10, id // 100 + 10] * 3, 1))
        for scrub in driver.take(Scrub):
            checks += 1
            driver.tell(Scrubbed(scrub.ticket, b"", 0.0))
    assert not driver.stats.unchecked_pages
    assert 0 < checks <= 2 * 500 / (1024 * RECENT_SHARE) + 1
