"""Flags as data, so that the parser and docs/flags.md are made from the same tables."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs


@attrs.frozen
class Flag:
    names: list[str]
    help: str
    options: dict[str, Any]
    """For `add_argument`."""


def value(
    usage: str, parse: Callable[[str], object], default: object, help: str, **options: Any
) -> Flag:
    """`usage` is the flag's spellings, then a name for its value."""
    *names, metavar = usage.split()
    return Flag(names, help, {"metavar": metavar, "type": parse, "default": default, **options})


def choice(name: str, choices: Sequence[str], help: str, **aliases: str) -> Flag:
    """The first choice is the default."""

    def usual_name(text: str) -> str:
        return aliases.get(text.lower(), text.lower())

    return Flag([name], help, {"choices": choices, "default": choices[0], "type": usual_name})


def switch(names: str, help: str) -> Flag:
    return Flag(names.split(), help, {"action": "store_true"})


def add_groups(parser: argparse.ArgumentParser, groups: Mapping[str, list[Flag]]) -> None:
    for title, members in groups.items():
        group = parser.add_argument_group(title)
        for flag in members:
            shown = "" if flag.options.get("default") is None else " Default: %(default)s."
            group.add_argument(*flag.names, help=flag.help + shown, **flag.options)
