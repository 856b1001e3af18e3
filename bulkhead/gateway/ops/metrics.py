"""`/metrics`: SGLang's names where they mean the same here, and Bulkhead's own for faults.

Every label comes from the configuration or from a closed set, and none from a client.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import attrs
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from bulkhead.gateway.exchange import Exchange
from bulkhead.gateway.ledger import Ledger
from bulkhead.gateway.ops.activity import RECENT_SAMPLES, Activity
from bulkhead.gateway.ops.incidents import Incidents
from bulkhead.gateway.ops.journal import Journal
from bulkhead.gateway.ops.meters import Histogram, Meters
from bulkhead.gateway.ops.tiers import Tiers
from bulkhead.gateway.route import Access, Route
from bulkhead.messages.base import Role
from bulkhead.messages.config import Config, Rung
from bulkhead.messages.faults import FaultKind
from bulkhead.messages.layout import PageLayout
from bulkhead.messages.lifecycle import ServerState
from bulkhead.messages.tiers import FailureCause

MEDIA = "text/plain; version=0.0.4; charset=utf-8"

Series = Mapping[tuple[str, ...], float]
"""By the values of the labels."""


def _supervised(config: Config) -> list[Role]:
    """Not those that the server is meant to be without, whose absence would raise alarms."""
    absent = {Role.SUPERVISOR}
    if config.tiers is None:
        absent |= {Role.CACHE_CONTROLLER, Role.STORAGE}
    elif config.tiers.storage is None:
        absent.add(Role.STORAGE)
    return [role for role in Role if role not in absent]


@attrs.frozen(eq=False)
class Metrics:
    _config: Config
    _ledger: Ledger
    _meters: Meters
    _activity: Activity
    _incidents: Incidents
    _tiers: Tiers
    _journal: Journal

    def routes(self) -> list[Route]:
        about = "Metrics for Prometheus"
        return [Route("GET /metrics", self._scrape, about, Access.PUBLIC, reply=str, media=MEDIA)]

    async def _scrape(self, exchange: Exchange) -> None:
        exchange.respond_as(MEDIA, generate_latest(self))

    def collect(self) -> Iterator[Metric]:
        yield from self._traffic()
        if (tiers := self._config.tiers) is not None:
            yield from self._host_tier()
            if tiers.storage is not None:
                yield from self._storage_tier()
        yield from self._health()

    # fmt: off
    def _traffic(self) -> Iterator[Metric]:
        load, meters, activity = self._ledger.replicas.load, self._meters, self._activity
        page, ended = self._config.limits.page_size, meters.outcomes
        recently = f"over the last {RECENT_SAMPLES} s"
        for name, about, value in [
            ("num_running_reqs", "Requests in the batch.", load.running),
            ("num_queue_reqs", "Requests that wait.", activity.waiting),
            ("num_used_tokens", "KV tokens that requests hold.", load.used_pages * page),
            ("token_usage", "The share of the KV pool that requests hold.",
             load.used_pages / (load.total_pages or 1)),
            ("swa_token_usage", "The same of the sliding-window pool.", load.window_usage),
            ("max_total_num_tokens", "The size of the KV pool.", self._ledger.status.pool_tokens),
            ("gen_throughput", f"Output tokens per second, {recently}.", activity.throughput),
            ("cache_hit_rate", f"The cached share of prompt tokens, {recently}.",
             activity.cache_hit_rate or 0),
        ]:
            yield self._family(GaugeMetricFamily, f"sglang:{name}", about, {(): value})
        for name, about, value in [
            ("prompt_tokens", "Prompt tokens, cached or not.", meters.prompt_tokens),
            ("cached_tokens", "Prompt tokens from the prefix cache.", meters.cached_tokens.total()),
            ("generation_tokens", "Output tokens.", meters.output_tokens),
            ("num_requests", "Requests that have ended, in whatever way.", ended.total()),
            ("num_aborted_requests", "Requests that were aborted, or whose client left.",
             ended["aborted"] + ended["cancelled"]),
            ("num_retracted_requests", "Preemptions.", meters.preemptions),
            ("evicted_tokens", "Tokens evicted from the prefix cache.",
             meters.evicted_pages * page),
        ]:
            yield self._family(CounterMetricFamily, f"sglang:{name}", about, {(): value})
        for name, about, histogram in [
            ("time_to_first_token", "From admission to the first token.", meters.first_token),
            ("inter_token_latency", "From one token to the next.", meters.between_tokens),
            ("e2e_request_latency", "From admission to the finish.", meters.end_to_end),
            ("queue_time", "In the scheduler's queue, before the first step.", meters.queued),
        ]:
            yield self._histogram(f"sglang:{name}_seconds", about, histogram)
        yield self._family(CounterMetricFamily, "bulkhead:cached_tokens",
                           "Prompt tokens from the prefix cache, by where they were found.",
                           {(tier,): n for tier, n in meters.cached_tokens.items()}, ["tier"])

    def _host_tier(self) -> Iterator[Metric]:
        tiers, meters, page = self._tiers, self._meters, self._config.limits.page_size
        for name, about, pages in [
            ("hicache_host_used_tokens", "KV tokens in the host tier.", tiers.host.used_pages),
            ("hicache_host_total_tokens", "The size of the host tier.", tiers.host.total_pages),
        ]:
            yield self._family(GaugeMetricFamily, f"sglang:{name}", about, {(): pages * page})
        for name, about, value in [
            ("sglang:load_back_tokens", "Tokens copied from the host tier to the device.",
             meters.loaded_pages * page),
            ("bulkhead:load_back_bytes", "The size of those copies.",
             meters.loaded_pages * PageLayout.of(self._config).page_bytes),
            ("bulkhead:load_back_seconds", "How long those copies took.", meters.load_s),
            ("bulkhead:host_offloaded_tokens", "Tokens copied from the device to the host tier.",
             tiers.offloaded_pages * page),
            ("bulkhead:host_evicted_tokens", "Tokens evicted from the host tier.",
             tiers.evicted_pages * page),
            ("bulkhead:host_skipped_tokens", "Tokens that found all of the host tier in use.",
             tiers.skipped_pages * page),
            ("bulkhead:discredited_pages", "Pages dropped from the tiers as possibly wrong.",
             tiers.discredited_pages),
        ]:
            yield self._family(CounterMetricFamily, name, about, {(): value})

    def _storage_tier(self) -> Iterator[Metric]:
        tiers, page = self._tiers, self._config.limits.page_size
        for name, about, pages in [
            ("prefetched_tokens", "Tokens read from storage.", tiers.fetched_pages),
            ("backuped_tokens", "Tokens written to storage.", tiers.stored_pages),
        ]:
            yield self._family(CounterMetricFamily, f"sglang:{name}", about, {(): pages * page})
        yield self._family(GaugeMetricFamily, "bulkhead:storage_available",
                           "0 while the backend is left alone after a failure, or has no actor.",
                           {(): tiers.storage.available})
        failures = dict.fromkeys(get_args(FailureCause), 0) | tiers.failures
        yield self._family(CounterMetricFamily, "bulkhead:storage_failures",
                           "Reads and writes that failed. None of them fails a request.",
                           {(cause,): count for cause, count in failures.items()}, ["cause"])

    def _health(self) -> Iterator[Metric]:
        status, incidents = self._ledger.status, self._incidents
        ready = [actor.role for actor in status.actors if actor.state == "ready"]
        roles = _supervised(self._config)
        gauges: list[tuple[str, str, Series, Sequence[str]]] = [
            ("state", "1 for the state that the server is in.",
             {(each,): each == status.state for each in get_args(ServerState)}, ["state"]),
            ("ready_actors", "Processes that can do their job.",
             {(role,): ready.count(role) for role in roles}, ["actor"]),
            ("degraded", "1 for a feature that faults have switched off.",
             {(rung,): rung in status.degraded for rung in Rung}, ["feature"]),
            ("quarantined_requests", "Convicted requests that are refused if they come again.",
             {(): len(status.refusals)}, []),
        ]
        # Faults start at 0, because Prometheus sees no increase in a series that is new.
        counters: list[tuple[str, str, Series, Sequence[str]]] = [
            ("faults", "Incidents.",
             {key: incidents.faults[key] for key in itertools.product(roles, FaultKind)},
             ["actor", "kind"]),
            ("restarts", "Processes replaced, after a fault or by the operator.",
             {(a.role,): a.restarts for a in status.actors if a.role in roles}, ["actor"]),
            ("quarantines", "Requests convicted of faulting the server.",
             {(): incidents.convictions}, []),
            ("recomputed_tokens", "KV tokens that failed their check after a fault.",
             {(): incidents.recomputed_tokens}, []),
            ("failed_requests", "Requests that ended in an error after their admission.",
             {(): self._meters.outcomes["failed"]}, []),
            ("dropped_log_lines", "Lines of --log-requests that could not be written.",
             {(): self._journal.dropped_lines}, []),
        ]
        for name, about, series, labels in gauges:
            yield self._family(GaugeMetricFamily, f"bulkhead:{name}", about, series, labels)
        for name, about, series, labels in counters:
            yield self._family(CounterMetricFamily, f"bulkhead:{name}", about, series, labels)
        yield self._histogram("bulkhead:stall_seconds", "How long each fault paused the streams.",
                              incidents.stalls)
    # fmt: on

    def _family(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        about: str,
        series: Series,
        labels: Sequence[str] = (),
    ) -> Metric:
        family = kind(name, about, labels=["model_name", *labels])
        for values, number in series.items():
            family.add_metric([self._config.gateway.model_name, *values], number)
        return family

    def _histogram(self, name: str, about: str, histogram: Histogram) -> Metric:
        bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
        family = HistogramMetricFamily(name, about, labels=["model_name"])
        family.add_metric([self._config.gateway.model_name], buckets, histogram.sum)
        return family
