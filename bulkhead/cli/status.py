"""`bulkhead status`."""

import argparse

import trio

from bulkhead.cli.display import JSON, as_json, columns
from bulkhead.cli.options import add_groups
from bulkhead.cli.remote import ADDRESS, Remote, Status

GROUPS = {"Server": ADDRESS, "Report": [JSON]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_groups(parser, GROUPS)


def run(arguments: argparse.Namespace) -> int:
    status = trio.run(Remote.named_by(arguments).status)
    print(as_json(status) if arguments.json else describe(status))
    return 0


def describe(status: Status) -> str:
    requests, pages = status.requests, status.pages
    facts = [
        ("state", status.state),
        ("requests", f"{requests.running} running, {requests.waiting} waiting"),
        ("pages", f"{pages.in_use} in use, {pages.cached} cached, {pages.free} free"),
    ]
    if status.degraded:
        features = ", ".join(status.degraded)
        facts.append(("switched off", f"{features}, until `bulkhead restart executor`"))
    actors = [(actor.name, actor.pid, actor.state, actor.restarts) for actor in status.actors]
    return f"{columns(facts)}\n\n{columns([('actor', 'pid', 'state', 'restarts'), *actors])}"
