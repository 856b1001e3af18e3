"""When the scheduler waits for the cache controller, and when it offers it pages."""

import itertools

import pytest

from bulkhead.actors.cache_controller.core import CacheController
from bulkhead.messages.base import Role, pack, unpack
from bulkhead.messages.faults import Verdict
from bulkhead.messages.lifecycle import PeerDown, PeerUp
from bulkhead.messages.page_key import CacheKey
from bulkhead.messages.steps import Compile, Compiled, Offload, Offloaded, Verified, Verify
from bulkhead.messages.tiers import NO_SLOT, Found, Granted, Invalidate, Lookup, Offer
from tests.actors.scheduler.driver import TOKEN, Driver, prompt, request


def tiered(write_policy="write_through", **options):
    """The subscription is a real controller's. The test gives all its other answers."""
    driver = Driver(sections={"tiers": {"write_policy": write_policy}}, **options)
    [(_, subscribe)] = CacheController(driver.config, 1).receive(PeerUp(Role.SCHEDULER, 1), 0.0)
    driver.tell(PeerUp(Role.CACHE_CONTROLLER, 9), subscribe)
    return driver


def miss(driver, *requests):
    driver.tell(*requests)
    driver.tell(*(Found(lookup.ticket, b"") for lookup in driver.take(Lookup)))


def offered(driver, *requests):
    """Runs them, and declines all offers. Returns the first token of each page in those."""
    miss(driver, *requests)
    driver.run()
    firsts = []
    while offers := driver.take(Offer):
        firsts += [unpack(page.tokens)[0] for offer in offers for page in offer.pages]
        driver.run(*(Granted(each.ticket, pack([NO_SLOT] * len(each.pages))) for each in offers))
    return firsts


def test_a_pool_that_was_replaced_takes_no_page_from_the_lower_tiers():
    driver = tiered()
    for number, reloaded in enumerate([True, False]):
        offered(driver, request(number, prompt(10, 9), 1))
        report = driver.kill_executor()
        driver.promote(reloaded=reloaded)
        driver.tell(Verified(b""), Verdict(report.dead))
        assert driver.audit(bad_pages=range(1000))
        assert bool(driver.take(Invalidate)) != reloaded


def test_each_new_controller_is_told_what_was_damaged():
    driver = tiered()
    offered(driver, request(1, prompt(10, 9), 1))
    driver.take_over()
    assert driver.audit(bad_pages=range(1000))
    damaged = {key for sent in driver.take(Invalidate) for key in sent.keys}
    for epoch in 9, 10:
        driver.tell(PeerDown(Role.CACHE_CONTROLLER, epoch))
        driver.tell(PeerUp(Role.CACHE_CONTROLLER, epoch + 1))
        [again] = driver.take(Invalidate)
        assert set(again.keys) == damaged and len(damaged) == 2


def test_a_request_that_waits_for_its_lookup_holds_up_nobody():
    driver = tiered()
    miss(driver, request(1, prompt(10, 9), 3))
    driver.tell(request(2, prompt(30, 9), 1), request(3, prompt(50, 9), 1))
    slow, quick = driver.take(Lookup)
    assert driver.run(Found(quick.ticket, b"")) == [{1: 9}, {1: 1, 3: 9}, {1: 1}]
    driver.tell(Found(slow.ticket, pack([5, 6])))
    assert (driver.batches, driver.steps[0].load.slots) == ([{2: 1}], pack([5, 6]))


def test_a_late_answer_is_not_stuck_behind_a_request_that_does_not_fit():
    driver = tiered(pool_tokens=48)
    miss(driver, request(1, prompt(10, 9), 8))
    driver.tell(request(2, prompt(30, 5), 1), request(3, prompt(50, 40), 1))
    slow, large = driver.take(Lookup)
    driver.tell(Found(large.ticket, b""))
    driver.finish()
    driver.tell(Found(slow.ticket, b""))
    driver.finish()
    assert driver.batches == [{1: 1, 2: 5}]


def test_long_prompts_are_looked_up_a_few_at_a_time():
    driver = tiered(pool_tokens=30_000, page_size=1, context_length=20_002)
    driver.tell(*(request(id, [id] * 20_001, 1) for id in range(1, 50)))
    assert 2 <= len(driver.take(Lookup)) <= 3


def test_the_pages_of_a_finished_request_are_offered_while_others_run():
    driver = tiered()
    miss(driver, request(1, prompt(10, 9), 2), request(2, prompt(30, 3), 8))
    while len(driver.tokens(1)) < 2:
        assert driver.take(Offer) == []
        driver.finish()
    assert driver.steps
    assert {unpack(page.tokens)[0] for page in driver.take(Offer)[0].pages} == {10, 14, 30}


def test_the_controllers_death_ends_the_wait():
    driver = tiered()
    assert driver.run(request(1, prompt(10, 9), 1)) == []
    assert driver.run(PeerDown(Role.CACHE_CONTROLLER, 9)) == [{1: 9}]


@pytest.mark.parametrize(
    ("policy", "computed", "reused", "evicted"),
    [
        ("write_through", [10, 14], [10], [50, 54, 58]),
        ("write_through_selective", [], [10], []),
        ("write_back", [], [], [10, 14]),
    ],
)
def test_each_write_policy_offers_on_its_occasion(policy, computed, reused, evicted):
    driver = tiered(policy, pool_tokens=20)
    assert offered(driver, request(1, prompt(10, 9), 1)) == computed
    assert offered(driver, request(2, prompt(10, 5), 1)) == reused
    assert offered(driver, request(3, prompt(50, 13), 1)) == evicted


@pytest.mark.parametrize("policy", ["write_through_selective", "write_back"])
def test_a_model_with_a_window_always_writes_through(policy):
    assert offered(tiered(policy, window=4), request(1, prompt(10, 9), 1)) == [10, 14]


def test_an_admission_waits_for_the_write_back_of_what_it_evicts():
    driver = tiered("write_back", pool_tokens=20)
    offered(driver, request(1, prompt(10, 9), 1))
    miss(driver, request(2, prompt(50, 17), 1))
    [offer] = driver.take(Offer)
    assert driver.run(Granted(offer.ticket, pack([0, 1]))) == []
    [offload] = driver.take(Offload)
    assert driver.run(Offloaded(offload.ticket, b"")) == [{2: 17}]


@pytest.mark.parametrize(("scrub_share", "evicted"), [(0, []), (0.004, [10, 14])])
def test_what_is_evicted_for_the_scrubbers_reserve_is_written_back(scrub_share, evicted):
    driver = tiered("write_back", pool_tokens=20, scrub_share=scrub_share)
    offered(driver, request(1, prompt(10, 9), 1))
    assert offered(driver, request(2, prompt(50, 9), 1)) == evicted


def test_a_decode_does_not_wait_for_the_controller_to_evict():
    driver = tiered("write_back", pool_tokens=20)
    offered(driver, request(1, prompt(10, 9), 1))
    driver.run(request(2, prompt(50, 3), 17))
    assert (driver.tokens(2), driver.stats.evicted_pages) == ([TOKEN] * 17, 2)


def test_a_prefill_that_outruns_its_offloads_waits_for_them_to_return_window_pages():
    driver = tiered(window=4, pool_tokens=256, max_running_requests=1, prefill_tokens=8)
    miss(driver, request(1, prompt(10, 200), 1))
    slots = itertools.count()
    while driver.steps:
        grants = [(each.ticket, [next(slots) for _ in each.pages]) for each in driver.take(Offer)]
        driver.tell(*(Granted(ticket, pack(granted)) for ticket, granted in grants))
        driver.finish()
    assert not driver.tokens(1)
    driver.run(*(Offloaded(each.ticket, b"") for each in driver.take(Offload)))
    assert driver.tokens(1) == [TOKEN]


def test_a_load_that_overtakes_the_audit_leaves_no_window_page_unverified():
    driver = tiered(window=8, pool_tokens=80)
    offered(driver, request(1, prompt(10, 33), 1))
    first, second, *others = driver.cache.tree.match(unpack(pack(prompt(10, 33))), 32, CacheKey())
    for node in first, *others:
        driver.cache.secondary[1].detach(node)
    driver.tell(request(2, prompt(10, 33), 1, grammar="slow to compile"))
    [lookup] = driver.take(Lookup)
    driver.tell(Found(lookup.ticket, pack(range(8))))
    page_of = driver.cache.secondary[1].page_of
    suspect = page_of(second)

    driver.take_over()
    assert driver.run(Compiled(driver.take(Compile)[-1].ticket)) == [{2: 1}]
    verified = []
    while checks := driver.take(Verify):
        verified += unpack(checks[0].pages[1])
        driver.tell(Verified(b""))
    assert suspect in verified or page_of(second) != suspect


@pytest.mark.parametrize("granted_in_time", [True, False])
def test_pages_whose_copy_a_takeover_stops_are_offered_again(granted_in_time):
    driver = tiered()
    miss(driver, request(1, prompt(10, 9), 1))
    driver.run()
    [offer] = driver.take(Offer)
    grant = Granted(offer.ticket, pack([0, 1]))
    if granted_in_time:
        driver.tell(grant)
    report = driver.kill_executor()
    if not granted_in_time:
        driver.tell(grant)
    driver.promote()
    assert (report.copying, driver.take(Offer)) == (granted_in_time, [])
    driver.tell(Verified(b""), Verdict(report.dead))
    assert [each.pages for each in driver.take(Offer)] == [offer.pages]
