"""Finds the subcommand, and imports only that one.

A subcommand is a module of this package with `add_arguments(parser)`, `run(arguments) -> int`, and
`GROUPS`, its flags as `options` describes them, from which docs/flags.md is made.
"""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from bulkhead import __version__
from bulkhead.cli.display import safe
from bulkhead.messages.config import StartError

COMMANDS = {
    "serve": "serve a model over HTTP",
    "warm": "compile the kernels that serve will need, given the same flags",
    "chat": "chat with a running server in the terminal",
    "status": "show a server's state, load and actors",
    "incidents": "list a server's faults, or show one in full",
    "restart": "replace one actor of a server, without losing a request",
    "stop": "let a server finish its requests, and wait for it to exit",
    "cache": "count, check or delete the pages of a storage tier",
    "bench": "measure any OpenAI-compatible server",
    "drill": "inject faults into a server under load, and check every stream",
    "replay": "run a crash dump's steps again, to name the layer and kernel that fault",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(
        prog="bulkhead", description="An LLM inference server that a GPU fault does not take down."
    )
    parser.add_argument("--version", action="version", version=f"bulkhead {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary}.")
        if words[:1] == [name]:
            module = importlib.import_module(f"bulkhead.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(words)
    try:
        return int(arguments.run(arguments))
    except StartError as error:
        cause = safe(" ".join(str(error).splitlines()))
        print(f"bulkhead {arguments.command}: {cause}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
