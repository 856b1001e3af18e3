"""Finds the subcommand, and imports only its module.

A subcommand is a function that returns an exit status. One that takes the server's flags is given
`ServerArgs`. Any other is given the parsed flags that `options.command` declares for it.
"""

import argparse
import pkgutil
import signal
import sys
from collections.abc import Callable, Sequence

from bulkhead import __version__
from bulkhead.cli.display import exit_on_broken_pipe, safe
from bulkhead.config.args import ServerArgs
from bulkhead.config.options import Command
from bulkhead.messages.config import StartError

COMMANDS = {
    "serve": ("serve", "serve a model over HTTP"),
    "warm": ("warm", "compile the kernels that serve will need, given the same flags"),
    "batch": ("batch", "serve a file in OpenAI's batch format, given the flags of serve"),
    "chat": ("chat", "chat with a running server in the terminal"),
    "status": ("status", "show a server's state, load and actors"),
    "incidents": ("incidents", "list a server's faults, or show one in full"),
    "restart": ("control", "replace one actor of a server, without losing a request"),
    "stop": ("control", "let a server finish its requests, and wait for it to exit"),
    "cache": ("cache", "count, check or delete the pages of a storage tier"),
    "bench": ("bench", "measure any OpenAI-compatible server"),
    "drill": ("drill", "inject faults into a server under load, and check every stream"),
    "replay": ("replay", "run a crash dump's steps again, to name the layer and kernel that fault"),
}
"""The module of this package that defines each subcommand, and the subcommand's summary."""


def load(name: str) -> Command | Callable[[ServerArgs], int]:
    command: Command = pkgutil.resolve_name(f"bulkhead.cli.{COMMANDS[name][0]}:{name}")
    return command


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(
        prog="bulkhead", description="An LLM inference server that a GPU fault does not take down."
    )
    parser.add_argument("--version", action="version", version=f"bulkhead {__version__}")
    subcommands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parsers = {
        name: subcommands.add_parser(name, help=summary, description=f"{summary}.")
        for name, (_, summary) in COMMANDS.items()
    }
    name = parser.parse_args(words[:1]).command
    try:
        status = _run(name, parsers[name], words[1:])
        print(end="", flush=True)  # so that a broken pipe shows here, and not at exit
        return status
    except StartError as error:
        print(f"bulkhead {name}: {safe(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        exit_on_broken_pipe(sys.stdout)


def _run(name: str, parser: argparse.ArgumentParser, words: list[str]) -> int:
    if isinstance(command := load(name), Command):
        command.add_arguments(parser)
        if not command.takes_server_flags:
            return command.run(parser.parse_args(words))
    from bulkhead.config.parse import from_command_line  # the other commands need no tokenizer

    if isinstance(command, Command):
        own = [flag.options["metavar"] for group in command.groups.values() for flag in group]
        parser.usage = f"%(prog)s {' '.join(own)} MODEL [flags]"
        flags = argparse.Namespace()
        flags.server = from_command_line(words, parser, flags)
        return command.run(flags)
    parser.epilog = command.__doc__
    return command(from_command_line(words, parser))
