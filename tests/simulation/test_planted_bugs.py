"""Mistakes that someone could make in a core. The simulation must catch each of them."""

import re
from collections.abc import Sequence

import attrs
import pytest
from msgspec.structs import replace

from bulkhead.actors.cache_controller.core import CacheController
from bulkhead.actors.cache_controller.lookups import Lookups
from bulkhead.actors.cache_controller.recent_writes import RecentWrites
from bulkhead.actors.runtime import peers
from bulkhead.actors.runtime.isolation import Isolation
from bulkhead.actors.runtime.peers import PeerTable
from bulkhead.actors.scheduler import core, planner, scrubber
from bulkhead.actors.scheduler.admission import AdmissionControl
from bulkhead.actors.scheduler.cache.load_back import LoadBack
from bulkhead.actors.scheduler.cache.manager import KVCacheManager
from bulkhead.actors.scheduler.cache.page_pool import PagePool
from bulkhead.actors.scheduler.cache.radix_cache import RadixCache
from bulkhead.actors.scheduler.cache.recurrent import SnapshotGroup
from bulkhead.actors.scheduler.cache.sliding_window import SlidingWindowGroup
from bulkhead.actors.scheduler.cache.tier_link import TierLink
from bulkhead.actors.scheduler.commit import Commit
from bulkhead.actors.scheduler.history import FormerReaders, RecentOffloads
from bulkhead.actors.scheduler.planner import Planner
from bulkhead.actors.scheduler.recovery import CacheAudit
from bulkhead.actors.scheduler.released import ReleasedPages
from bulkhead.actors.scheduler.request import Phase, Request
from bulkhead.actors.scheduler.scrubber import Damage, Scrubber
from bulkhead.actors.supervisor.children import Cause, Child, ChildTable, ReplicaChildren, State
from bulkhead.actors.supervisor.core import Supervisor
from bulkhead.actors.supervisor.failover import Failover, Memory
from bulkhead.actors.supervisor.incidents import IncidentLog
from bulkhead.actors.supervisor.replicas import Replicas, TierActors
from bulkhead.actors.supervisor.shutdown import ShutdownSequence
from bulkhead.actors.supervisor.updates import Updates
from bulkhead.actors.tokenizer.output_processor import OutputProcessor
from bulkhead.gateway.core.dispatch import Dispatcher
from bulkhead.gateway.core.history import Produced
from bulkhead.gateway.core.ledger import Ledger
from bulkhead.gateway.core.request import RequestState
from bulkhead.gateway.core.takeover import Takeover
from bulkhead.messages.base import Role, pack
from bulkhead.messages.faults import Faulted
from bulkhead.messages.lifecycle import PeerDown
from bulkhead.messages.page_key import CacheKey
from bulkhead.messages.steps import RESERVED_PAGE, Verified, Verify
from bulkhead.messages.tiers import NO_SLOT
from bulkhead.testing import SimulationFailed, simulate
from bulkhead.testing.simulation import executor, faults, scenario
from bulkhead.testing.simulation.device import Recurrence
from bulkhead.testing.simulation.scenario import (
    FIRST_RECURRENT_SEED,
    FIRST_SCRUBBED_SEED,
    FIRST_TRAINED_SEED,
    IMAGE_SEEDS,
    POOLING_SEEDS,
    STRESS_EVERY,
)


@attrs.frozen
class Runs:
    """The seeds that may catch a bug, and the settings of `scenario` that they are drawn with."""

    seeds: Sequence[int]
    settings: dict[str, object] = attrs.field(factory=dict)


ORDINARY_SEEDS = [seed for seed in range(2000) if seed % STRESS_EVERY]
ORDINARY, STRESS = Runs(ORDINARY_SEEDS), Runs(range(0, 6000, STRESS_EVERY))
WINDOWS, DRAFTS = Runs(range(1000), {"WINDOW_SHARE": 1}), Runs(ORDINARY_SEEDS, {"DRAFT_SHARE": 1})
TENSORS, STAGES, REPLICAS = (
    Runs(range(2000), {"SPREAD_SHARE": 1, "SHAPES": [shape]})
    for shape in [(2, 1, 1), (1, 2, 1), (1, 1, 2)]
)
RECURRENT = Runs(range(FIRST_RECURRENT_SEED, FIRST_RECURRENT_SEED + 2000))
RECURRENT_DRAFTS = Runs(RECURRENT.seeds, {"DRAFT_SHARE": 1})
SCRUBBED = Runs(range(FIRST_SCRUBBED_SEED, FIRST_SCRUBBED_SEED + 3000))
SCRUBBED_STRESS = Runs(SCRUBBED.seeds[::STRESS_EVERY])
IMAGES, POOLING = Runs(IMAGE_SEEDS[:2000]), Runs(POOLING_SEEDS[:2000])
IMAGES_DRAFTS = Runs(IMAGES.seeds, {"DRAFT_SHARE": 1})
TRAINED = Runs(range(FIRST_TRAINED_SEED, FIRST_TRAINED_SEED + 3000))
TRAINED_STRESS = Runs(TRAINED.seeds[::STRESS_EVERY])

BUGS = []


def bug(runs, known_seed, objection):
    """Registers a planted bug, with the pattern of the failure that it must cause.

    The known seed is tried first. If a change to a core has spoiled it, the others are searched.
    """

    def register(plant):
        BUGS.append(pytest.param(plant, runs, known_seed, objection, id=plant.__name__))
        return plant

    return register


def wrap(monkeypatch, owner, method, wrapper):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: wrapper(original, *arguments))


@bug(ORDINARY, 43, "wrong tokens|a row|conflict on page")
def free_a_preempted_request_before_its_step_reports(monkeypatch):
    def release_if_idle(original, admission, request, now):
        if request.phase is Phase.PREEMPTED:
            request.num_scheduled_tokens = request.num_computed_tokens
        original(admission, request, now)

    wrap(monkeypatch, AdmissionControl, "release_if_idle", release_if_idle)


@bug(ORDINARY, 5, "wrong tokens")
def forget_to_tell_the_executor_of_a_moved_page(monkeypatch):
    monkeypatch.setattr(Request, "resend_pages", lambda *_: None)


@bug(ORDINARY, 5, "pages are not conserved")
def leak_displaced_pages(monkeypatch):
    monkeypatch.setattr(KVCacheManager, "release_displaced", lambda *_: None)


@bug(ORDINARY, 30, "wrong tokens")
def skip_verification(monkeypatch):
    monkeypatch.setattr(core, "running_pages", lambda *_: Verify([b""], b"", b""))


@bug(ORDINARY, 79, "wrong tokens")
def trust_the_cache_after_a_takeover(monkeypatch):
    wrap(monkeypatch, CacheAudit, "on_answer", lambda original, audit, _: original(audit, []))


@bug(ORDINARY, 27, r"Output\(.*\) after \d+")
def accept_a_stale_attempt(monkeypatch):
    def decode(original, router, outputs):
        attempts = {id: request.attempt for id, request in router._requests.items()}
        return original(router, [replace(o, attempt=attempts.get(o.id, 0)) for o in outputs])

    wrap(monkeypatch, OutputProcessor, "_decode", decode)


@bug(ORDINARY, 50, "steps finish in the order|pop from an empty deque")
def accept_a_stale_epoch(monkeypatch):
    def admit(original, peer_table, sender, message):
        return [message] if sender in peer_table._retired else original(peer_table, sender, message)

    wrap(monkeypatch, PeerTable, "admit", admit)


@bug(ORDINARY, 1, "two executors can write")
def take_any_fault_for_a_fence(monkeypatch):
    def receive(original, supervisor, sender, message, now):
        fenced = replace(message, fenced=True) if isinstance(message, Faulted) else message
        original(supervisor, sender, fenced, now)

    wrap(monkeypatch, Supervisor, "receive", receive)


@bug(ORDINARY, 2, r"killed \d+ executors")
def ignore_the_order_to_isolate(monkeypatch):
    def on_verdict(original, scheduler, verdict, now):
        return original(scheduler, replace(verdict, isolate=[]), now)

    wrap(monkeypatch, core.Scheduler, "_on_verdict", on_verdict)
    monkeypatch.setattr(scenario, "AMPLE_RESTARTS", 30)  # or the run takes seconds to give up


@bug(WINDOWS, 3, "wrong tokens|lacks a page of its window")
def slide_the_window_a_token_early(monkeypatch):
    wrap(
        monkeypatch,
        SlidingWindowGroup,
        "advance",
        lambda advance, group, table, at, points: advance(group, table, at + 1, points),
    )


def primary_only(message):
    primary, *others = message.pages
    return replace(message, pages=[primary, *(bytes(len(pages)) for pages in others)])


@bug(WINDOWS, 4, "wrong tokens")
def load_only_the_primary_group(monkeypatch):
    def dispatch(original, loads, requests):
        leases, load = original(loads, requests)
        return leases, load and primary_only(load)

    wrap(monkeypatch, LoadBack, "dispatch", dispatch)


@bug(WINDOWS, 37, "wrong tokens")
def verify_only_the_primary_group_of_running_requests(monkeypatch):
    def running_pages(original, *arguments):
        verify = original(*arguments)
        return primary_only(verify)

    wrap(monkeypatch, core, "running_pages", running_pages)


@bug(WINDOWS, 0, "window pages are not conserved")
def free_a_window_page_that_is_being_offloaded(monkeypatch):
    def detach(original, windows, node):
        if windows.holders[windows.page_of(node)] == 1:
            windows.drop(windows.page_of(node))
        original(windows, node)

    wrap(monkeypatch, SlidingWindowGroup, "detach", detach)


@bug(STRESS, 1616, "an offload conflict on page")
def free_a_page_that_is_being_offloaded(monkeypatch):
    monkeypatch.setattr(PagePool, "release", lambda pool, page: pool.free.append(page))


@bug(STRESS, 52, "conflict on slot")
def take_an_executors_death_for_the_end_of_its_copies(monkeypatch):
    def on_peer_down(original, scheduler, peer, now):
        outgoing = original(scheduler, peer, now)
        if peer.role is Role.EXECUTOR:
            scheduler.hicache.on_executor_fenced()
        return outgoing

    wrap(monkeypatch, core.Scheduler, "_on_peer_down", on_peer_down)


@bug(STRESS, 0, "conflict on slot")
def use_a_new_controller_while_the_old_ones_copies_run(monkeypatch):
    def flush(original, link):
        orphaned, link._orphaned = link._orphaned, set()
        outgoing, link._orphaned = original(link), orphaned
        return outgoing

    wrap(monkeypatch, TierLink, "flush", flush)


@bug(STRESS, 4, "conflict on slot")
def use_the_tiers_while_an_old_schedulers_copies_run(monkeypatch):
    def flush(original, link):
        link.drained = True
        return original(link)

    wrap(monkeypatch, TierLink, "flush", flush)


@bug(STRESS, 200, "conflict on slot")
def take_slots_back_from_storage_before_it_has_exited(monkeypatch):
    def on_peer_down(original, controller, role, now):
        original(controller, role, now)
        while controller._held_by_dead_storage:
            controller._index.release(controller._held_by_dead_storage.pop())

    wrap(monkeypatch, CacheController, "_on_peer_down", on_peer_down)


@bug(STRESS, 184, "conflict on slot")
def start_a_controller_before_the_old_storage_has_exited(monkeypatch):
    def reconcile(original, tiers, config, now):
        original(tiers, config, now)
        actors, memory = tiers._actors, tiers._memory
        only_storage_left = actors.all(Role.STORAGE) and not actors.all(Role.CACHE_CONTROLLER)
        if config.tiers and memory and only_storage_left:
            actors.spawn(Role.CACHE_CONTROLLER, memory.for_controller(config), now)

    wrap(monkeypatch, TierActors, "reconcile", reconcile)


@bug(STRESS, 92, "wrong tokens")
def trust_a_load_that_failed_its_checksums(monkeypatch):
    def commit(original, planner, result, now):
        return original(planner, replace(result, bad_pages=b""), now)

    wrap(monkeypatch, Planner, "commit", commit)


@bug(STRESS, 8, "nobody has damaged it")
def count_every_granted_slot_as_filled(monkeypatch):
    def fill(original, controller, report, now):
        slots = pack(entry.slot for entry in controller._grants[report.ticket])
        original(controller, replace(report, slots=slots), now)

    wrap(monkeypatch, CacheController, "_fill", fill)


@bug(STRESS, 0, "wrong tokens")
def look_up_without_the_salt(monkeypatch):
    def begin(original, lookups, lookup, now):
        original(lookups, replace(lookup, cache_key=CacheKey()), now)

    wrap(monkeypatch, Lookups, "begin", begin)


@bug(STRESS, 0, "wrong tokens")
def match_on_the_device_without_the_salt(monkeypatch):
    wrap(
        monkeypatch,
        RadixCache,
        "match",
        lambda original, *given: original(*given[:3], CacheKey(), *given[4:]),
    )


@bug(STRESS, 0, "left in the cache controller")
def keep_a_dead_schedulers_slots(monkeypatch):
    monkeypatch.setattr(Lookups, "release_all", lambda _: None)


@bug(DRAFTS, 1, r"(length|page index) \d+ is outside|more pages than a row")
def draft_past_the_context_limit(monkeypatch):
    def allocate_draft(original, admission, request, length):
        limits = admission._limits
        admission._limits = replace(limits, context_length=10**6)
        count = original(admission, request, length)
        admission._limits = limits
        return count

    wrap(monkeypatch, AdmissionControl, "allocate_draft", allocate_draft)


@bug(DRAFTS, 3, r"a row outgrows|length \d+ is outside")
def count_on_the_drafts_in_flight_being_rejected(monkeypatch):
    def allocate_draft(original, admission, request, length):
        scheduled = request.num_scheduled_tokens
        request.num_scheduled_tokens = request.num_computed_tokens
        count = original(admission, request, length)
        request.num_scheduled_tokens = scheduled
        return max(1, count)

    wrap(monkeypatch, AdmissionControl, "allocate_draft", allocate_draft)


@bug(DRAFTS, 129, "wrong tokens|lacks a page of its window")
def slide_the_window_by_drafts_in_flight(monkeypatch):
    def advance(original, commit, request, *more):
        original(commit, request, *more)
        ahead = request.num_computed_tokens + request.decoding
        commit._cache.advance_secondary(request.pages, ahead)

    wrap(monkeypatch, Commit, "_advance", advance)


@bug(DRAFTS, 1, r"wrong tokens|Output\(.*\) after \d+")
def give_a_run_past_its_end(monkeypatch):
    def accept(original, request, run, *more):
        output = original(request, run, *more)
        return replace(output, tokens=run) if output.finish else output

    wrap(monkeypatch, Request, "accept", accept)


@bug(DRAFTS, 21, "wrong tokens")
def look_for_nan_only_at_the_start_of_a_run(monkeypatch):
    def advance(original, commit, request, run, *more):
        original(commit, request, [run[0], *(max(token, 0) for token in run[1:])], *more)

    wrap(monkeypatch, Commit, "_advance_or_fail", advance)
    monkeypatch.setitem(faults._KINDS, faults.FaultType.NAN, 1000)


@bug(DRAFTS, 122, "wrong tokens|written twice")
def reclaim_draft_pages_without_telling_the_executor(monkeypatch):
    def take_back(original, admission):
        before = {r: (r.pages.tables[0].num_sent, r.allocated_until) for r in admission.running}
        taken = original(admission)
        for request, state in before.items():
            request.pages.tables[0].num_sent, request.allocated_until = state
        return taken

    wrap(monkeypatch, AdmissionControl, "_reclaim_draft_pages", take_back)


@bug(STAGES, 0, "tokens that it does not have")
def send_a_pipeline_no_inputs(monkeypatch):
    monkeypatch.setattr(planner, "_inputs", lambda _: [])


@bug(STAGES, 68, "wrong tokens")
def hear_only_the_ranks_that_draw(monkeypatch):
    wrap(monkeypatch, peers, "_merge_steps", lambda merge, all: merge([e for e in all if e.tokens]))


@bug(TENSORS, 23, "wrong tokens")
def hear_only_one_ranks_verification(monkeypatch):
    def merge(original, parts):
        return parts[0] if isinstance(parts[0], Verified) else original(parts)

    wrap(monkeypatch, peers, "_merge", merge)


@bug(TENSORS, 7, "wrong tokens")
def overlook_ranks_that_disagree(monkeypatch):
    monkeypatch.setattr(peers, "_agreed_tokens", lambda ours, _: ours.tokens)


@bug(TENSORS, 10, "left in a collective|different steps")
def keep_the_ranks_of_a_dead_scheduler(monkeypatch):
    def retire(original, child_table, child):
        executor = child_table.actors_of(child).ready(Role.EXECUTOR)
        if child.role is not Role.SCHEDULER or executor is None:
            return original(child_table, child)
        ranks, executor.processes = executor.processes, executor.processes[:1]
        was_ready = child.state is State.READY
        original(child_table, child)
        executor.processes = ranks
        return child_table.send(ranks[1:] * was_ready, PeerDown(child.role, child.epoch))

    wrap(monkeypatch, ChildTable, "retire", retire)


@bug(TENSORS, 19, "did not fail first")
def believe_the_first_rank_to_complain(monkeypatch):
    def cause_of_death(child, _):
        return next((Cause(*each) for each in child.faults.items()), None)

    monkeypatch.setattr(Child, "cause_of_death", cause_of_death)


@bug(TENSORS, 6, "two executors can write")
def take_one_ranks_fence_for_all(monkeypatch):
    def note(original, child, *arguments):
        original(child, *arguments)
        for process in child.processes:
            process.fenced = any(each.fenced for each in child.processes)

    wrap(monkeypatch, Child, "note", note)


@bug(TENSORS, 4, "memory that is not held")
def count_on_the_memory_of_a_node_that_was_killed(monkeypatch):
    def joined(original, supervisor, node, _, now):
        original(supervisor, node, True, now)

    wrap(monkeypatch, Supervisor, "node_joined", joined)


@bug(TENSORS, 81, r"waited \d+ s")
def wait_for_a_node_for_ever(monkeypatch):
    monkeypatch.setattr(Replicas, "stop_waiting", lambda *_: None)


@bug(TENSORS, 9, "has no stall")
def forget_a_stall_with_its_scheduler(monkeypatch):
    monkeypatch.setattr(IncidentLog, "defer_stall", lambda *_: None)


@bug(TENSORS, 0, "left in a peer table")
def keep_the_parts_of_an_answer(monkeypatch):
    def hear(original, self, message):
        if (whole := original(self, message)) and self._size > 1:
            self._parts[Verify, 0] = [message]
        return whole

    wrap(monkeypatch, peers.RankAggregator, "add", hear)


@bug(REPLICAS, 0, "an undisturbed replica is touched")
def stand_every_replica_down_with_one(monkeypatch):
    def retire_all(actors, *roles):
        for child in actors.child_table.children:
            if child.role in roles and child.state is not State.STOPPING:
                actors.child_table.retire(child)

    monkeypatch.setattr(ReplicaChildren, "retire_all", retire_all)


@bug(REPLICAS, 18, "has lost a request")
def move_every_replicas_requests_when_one_scheduler_dies(monkeypatch):
    def on_peer_down(original, dispatch, death, now):
        original(dispatch, death, now)
        for request in dispatch._requests.values():
            if request.dispatched:
                dispatch._take_back(request)

    wrap(monkeypatch, Dispatcher, "on_peer_down", on_peer_down)


@bug(RECURRENT, 1_000_210, "lost its state to a torn write")
def update_a_snapshot_in_place(monkeypatch):
    def grow(original, group, table, span):
        grown = original(group, table, span)
        held = [index for index, page in enumerate(table.pages) if page != RESERVED_PAGE]
        if grown and len(held) == 2 and group.holders[old := table.pages[held[0]]] == 1:
            if node := group._nodes.get(old):
                group.detach(node)
            group.drop(table.pages[held[1]])
            group.hold(old)
            table.pages[held[1]] = old
        return grown

    wrap(monkeypatch, SnapshotGroup, "grow", grow)


@bug(RECURRENT, 1_000_001, "wrong tokens")
def file_a_snapshot_under_the_page_before(monkeypatch):
    def attach(original, group, node, page):
        if node.index:
            original(group, node.parent, page)

    wrap(monkeypatch, SnapshotGroup, "attach", attach)


@bug(RECURRENT_DRAFTS, 1_000_001, "wrong tokens")
def leave_a_rejected_draft_in_the_convolution_history(monkeypatch):
    """Takes "written once" too far: the token that replaces a draft finds its slot filled."""

    tables, first = [], {}

    def advance(original, recurrence, value, token, position):
        original(recurrence, value, token, position)
        tables.append(recurrence._pages)  # so that its id names one admission on one rank
        for pool, slot in recurrence.written(position):
            if pool is recurrence._inputs:
                pool.values[slot] = first.setdefault((id(recurrence._pages), position), value)

    wrap(monkeypatch, Recurrence, "advance", advance)


@bug(RECURRENT_DRAFTS, 1_000_008, "lacks a needed")
def allocate_state_for_a_draft_as_if_it_were_accepted(monkeypatch):
    def grow(original, group, table, span):
        return original(group, table, span._replace(stepwise=False))

    wrap(monkeypatch, SnapshotGroup, "grow", grow)


@bug(RECURRENT, 1_000_010, "wrong tokens|fails its checksums")
def load_pages_without_their_snapshot(monkeypatch):
    wrap(
        monkeypatch, Lookups, "_report", lambda report, *on: replace(report(*on), snapshot=NO_SLOT)
    )


@bug(SCRUBBED, 5_000_012, "false alarm")
def scrub_a_token_that_no_step_has_reported(monkeypatch):
    def request_pages(original, spans, cache):
        ahead = [(attrs.evolve(r, num_computed_tokens=len(r.tokens)), at) for r, at in spans]
        return original(ahead, cache)

    wrap(monkeypatch, scrubber, "request_pages", request_pages)


@bug(SCRUBBED_STRESS, 5_000_728, "false alarm")
def let_a_load_overtake_a_scrub(monkeypatch):
    monkeypatch.setattr(executor, "takewhile", lambda _, jobs: jobs)


@bug(SCRUBBED, 5_000_035, "damaged page is never found")
def scrub_only_the_running_requests(monkeypatch):
    monkeypatch.setattr(Scrubber, "_slice_of_cache", lambda self: self._nodes.clear())


@bug(SCRUBBED, 5_000_003, "reads what followed from known damage")
def let_the_readers_of_a_damaged_page_go_on(monkeypatch):
    monkeypatch.setattr(AdmissionControl, "recompute", lambda *_: 0)


@bug(SCRUBBED, 5_000_026, "followed from known damage")
def drop_a_damaged_page_from_the_device_alone(monkeypatch):
    monkeypatch.setattr(TierLink, "invalidate", lambda *_: None)


@bug(SCRUBBED_STRESS, 5_000_148, "followed from known damage")
def forget_what_has_gone_to_storage(monkeypatch):
    monkeypatch.setattr(RecentOffloads, "add", lambda *_: None)


@bug(SCRUBBED_STRESS, 5_000_112, "followed from known damage")
def leave_the_repair_to_a_scheduler_that_has_died(monkeypatch):
    monkeypatch.setattr(RecentWrites, "add", lambda *_: None)


@bug(SCRUBBED, 5_000_025, "no incident names|never found is cached")
def release_a_requests_pages_unchecked(monkeypatch):
    monkeypatch.setattr(ReleasedPages, "add", lambda *_: None)


@bug(SCRUBBED, 5_000_000, "false alarm")
def check_a_released_page_after_its_reuse(monkeypatch):
    monkeypatch.setattr(ReleasedPages, "is_urgent", lambda *_: False)


@bug(SCRUBBED, 5_000_000, "no incident names")
def name_only_the_readers_that_still_run(monkeypatch):
    monkeypatch.setattr(FormerReaders, "add", lambda *_: None)


@bug(SCRUBBED, 5_000_003, "followed from known damage")
def keep_the_kv_of_damaged_weights(monkeypatch):
    monkeypatch.setattr(Scrubber, "distrust_all", lambda *_: Damage())


@bug(SCRUBBED, 5_000_003, "half loaded")
def tell_only_one_executor_to_reload(monkeypatch):
    def reconcile(failover, now, **options):
        original(failover, now, **options)
        if failover._actors.ready(Role.EXECUTOR):
            failover._memory.loads.clear()

    original = Failover.reconcile
    monkeypatch.setattr(Failover, "reconcile", reconcile)


@bug(ORDINARY, 7, "was sent")
def journal_outputs_without_their_text(monkeypatch):
    def replay(original, ledger, group, prompts, past):
        def muted(entry):
            return replace(entry, output=replace(entry.output, text=""))

        original(ledger, group, prompts, [muted(e) if type(e) is Produced else e for e in past])

    wrap(monkeypatch, Ledger, "_replay", replay)


@bug(ORDINARY, 111, "convicted of what another request did")
def blame_the_first_call_for_any_death_in_isolation(monkeypatch):
    def report(original, takeover, dead):
        if takeover._marker.alone:
            takeover._marker.alone = takeover._calls[0].id
        return original(takeover, dead)

    wrap(monkeypatch, Takeover, "report", report)


@bug(ORDINARY, 34, "convicted of a broken feature's fault")
def run_the_suspects_without_a_canary(monkeypatch):
    def add(original, isolation, suspects):
        original(isolation, suspects)
        isolation._canary_due = False

    wrap(monkeypatch, Isolation, "add", add)


@bug(ORDINARY, 79, "left open by a server that had drained")
def end_a_drain_when_its_gateway_dies(monkeypatch):
    def waited_enough(original, shutdown, now):
        no_gateway = shutdown.begun and not shutdown._frontend.ready(Role.GATEWAY)
        return no_gateway or original(shutdown, now)

    wrap(monkeypatch, ShutdownSequence, "_waited_enough", waited_enough)


@bug(IMAGES, 7_000_000, "wrong tokens|a wrong page")
def leave_an_images_content_out_of_the_page_key(monkeypatch):
    monkeypatch.setattr(CacheKey, "with_images", lambda key, images: key)


@bug(IMAGES, 7_000_003, "ends inside an image")
def end_a_chunk_inside_a_bidirectional_image(monkeypatch):
    monkeypatch.setattr(planner, "run_around", lambda images, position: None)


@bug(IMAGES, 7_000_020, "not finite")
def keep_no_pixels_for_a_prompt_that_is_being_encoded(monkeypatch):
    def image_files(request):
        return [image.path for image in request.images]

    monkeypatch.setattr(RequestState, "image_files", property(image_files))


@bug(IMAGES, 7_000_005, "got .*, not")
def take_a_prompt_that_is_to_be_scored_from_the_cache(monkeypatch):
    monkeypatch.setattr(Request, "reusable_tokens", property(lambda r: len(r.tokens) - 1))


@bug(IMAGES_DRAFTS, 7_000_000, "got .*, not")
def report_the_experts_of_rejected_drafts(monkeypatch):
    def emit(original, commit, request, run, logprobs, drafted):
        original(commit, request, run, logprobs, len(run) - 1)

    wrap(monkeypatch, Commit, "_emit", emit)


@bug(POOLING, 8_000_070, "an input is cut")
def cut_an_input_that_is_pooled_whole(monkeypatch):
    def init(original, planner, *arguments):
        original(planner, *arguments)
        planner._whole_inputs = False

    wrap(monkeypatch, Planner, "__init__", init)


@bug(TRAINED, 9_000_007, "KV of other weights")
def keep_the_kv_through_an_update(monkeypatch):
    monkeypatch.setattr(core.Scheduler, "_drop_kv", lambda scheduler, now: None)


@bug(TRAINED, 9_000_017, "written under a step|runs on")
def commit_without_waiting_for_the_steps(monkeypatch):
    monkeypatch.setattr(Updates, "_drained", lambda updates: True)


@bug(TRAINED, 9_000_046, "a mixture|half written")
def trust_the_weights_after_a_failed_commit(monkeypatch):
    monkeypatch.setattr(Memory, "forget_fingerprints", lambda memory: None)


@bug(TRAINED_STRESS, 9_000_016, "KV of other weights")
def store_new_kv_under_the_old_digest(monkeypatch):
    def now_holds_wanted(original, memory):
        old = memory.ranks[0].weights_digest
        original(memory)
        memory.ranks = [replace(rank, weights_digest=old) for rank in memory.ranks]

    wrap(monkeypatch, Memory, "now_holds_wanted", now_holds_wanted)


def objects(seed, objection):
    try:
        simulate(seed)
    except SimulationFailed as failure:
        assert str(failure).startswith(f"seed {seed}: ")
        return re.search(objection, str(failure))
    return False


@pytest.mark.parametrize(("plant", "runs", "known_seed", "objection"), BUGS)
def test_the_simulation_catches(plant, runs, known_seed, objection, monkeypatch):
    # Runs are quickest with one rank and no drafts.
    for name, value in ({"SPREAD_SHARE": 0, "DRAFT_SHARE": 0} | runs.settings).items():
        monkeypatch.setattr(scenario, name, value)
    plant(monkeypatch)
    found = next((seed for seed in [known_seed, *runs.seeds] if objects(seed, objection)), None)
    assert found is not None
    print(f"seed {found} catches it")
