"""`bulkhead status`: prints a running server's state as tables."""

import argparse
import itertools
from collections.abc import Sequence
from typing import TypeAlias

import trio

from bulkhead.bench.remote import Status
from bulkhead.cli.connect import ADDRESS, connect
from bulkhead.cli.display import JSON, as_json, columns
from bulkhead.config.options import command
from bulkhead.messages.config import Fallback
from bulkhead.messages.stats import SpeculationReport, TiersReport, WeightsReport

GROUPS = {"Server": ADDRESS, "Report": [JSON]}

PIDS_SHOWN = 4

Table: TypeAlias = Sequence[Sequence[object]]


@command(GROUPS)
def status(flags: argparse.Namespace) -> int:
    status = trio.run(connect(flags).status)
    print(as_json(status) if flags.json else describe(status))
    return 0


def describe(status: Status) -> str:
    requests, pages = status.requests, status.pages
    facts = [
        ("state", status.state),
        ("requests", f"{requests.running} running, {requests.waiting} waiting"),
        ("pages", f"{pages.in_use} in use, {pages.cached} cached, {pages.free} free"),
    ]
    if status.weights is not None:
        facts += _weights(status.weights)
    if status.speculation is not None:
        facts.append(("speculation", _speculation(status.speculation, status.degraded)))
    if status.tiers is not None:
        facts += _tiers(status.tiers)
    if status.degraded:
        features = ", ".join(status.degraded)
        facts.append(("switched off", f"{features}, until `bulkhead restart executor`"))
    tables = [facts, _replicas(status), _actors(status)]
    return "\n\n".join(columns(table) for table in tables if table)


def _weights(report: WeightsReport) -> list[tuple[str, str]]:
    facts = [("weight version", report.version)] if report.version != "default" else []
    if report.released:
        facts.append(("memory", "released, until POST /resume_memory_occupation"))
    elif report.paused:
        facts.append(("generation", "paused, until POST /continue_generation"))
    if report.needs_update:
        facts.append(("needs an update", report.needs_update))
    return facts


def _speculation(report: SpeculationReport, degraded: list[str]) -> str:
    idle = "switched off" if Fallback.SPECULATION in degraded else "backed off"
    said = f"{report.algorithm}, blocks of {report.block}, {'drafting' if report.active else idle}"
    if report.accept_length is None:
        return said
    return f"{said}; acceptance length {report.accept_length:.2f} over {report.rounds} rounds"


def _replicas(status: Status) -> Table:
    if len(status.replicas) < 2 and not any(replica.reason for replica in status.replicas):
        return []
    rows = [
        (index, r.state, r.requests.running, r.requests.waiting, r.pages.in_use, r.reason)
        for index, r in enumerate(status.replicas)
    ]
    return [("replica", "state", "running", "waiting", "pages in use", ""), *rows]


def _actors(status: Status) -> Table:
    """Lists each group of processes, with one row for each node that the group spans."""
    shown = {"replica": len(status.replicas) > 1, "node": status.nodes > 1}
    shown["ranks"] = status.ranks > 1
    header = ["actor", "replica", "node", "ranks", "state", "restarts", "restarts left"]
    header.insert(len(header) if shown["ranks"] else 1, "pid")  # a list of them goes last
    rows = []
    for group in status.groups:
        for node, (first, *others) in itertools.groupby(group, key=lambda actor: actor.node):
            last = others[-1] if others else None
            pids = [str(actor.pid) for actor in (first, *others) if actor.pid]
            cells = {
                "actor": f"{first.name}..{last.name.rpartition('-')[2]}" if last else first.name,
                "replica": first.replica,
                "node": node,
                "ranks": f"{first.rank}..{last.rank}" if last else first.rank,
                "state": first.state,
                "restarts": first.restarts,
                "restarts left": first.restarts_left,
                "pid": " ".join(pids[:PIDS_SHOWN] + ["..."] * (len(pids) > PIDS_SHOWN)) or None,
            }
            rows.append(cells)
    header = [name for name in header if shown.get(name, True)]
    return [header, *([row[name] for name in header] for row in rows)]


def _tiers(tiers: TiersReport) -> list[tuple[str, str]]:
    host, storage = tiers.host, tiers.storage
    size = host.total_pages * tiers.page_bytes + host.total_snapshots * tiers.snapshot_bytes
    held = f"{host.used_pages} of {host.total_pages} pages"
    if host.total_snapshots:
        held += f" and {host.used_snapshots} of {host.total_snapshots} snapshots"
    held += f" in use, {size / 1e9:.3g} GB in all"
    facts = [("host tier", held if host.total_pages else "unavailable")]
    if storage is not None:
        state = "available" if storage.available else "unavailable"
        traffic = f"{storage.fetched_pages} pages read, {storage.stored_pages} written"
        facts.append(("storage", f"{storage.backend}, {state}, {traffic}"))
        if failures := ", ".join(f"{n} {cause}" for cause, n in storage.failures.items()):
            facts.append(("storage failures", failures))
    if prompt_tokens := tiers.prompt_tokens:
        shares = (f"{n / prompt_tokens:.1%} {tier}" for tier, n in tiers.cached_tokens.items())
        facts.append(("cache hits", ", ".join(shares)))
    return facts
