"""Formats tables and JSON for a terminal, and ends a command whose reader has gone."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn, TextIO

import msgspec

from bulkhead.config.options import switch

JSON = switch("--json", "Print JSON instead of text.")


def safe(text: str) -> str:
    """Escapes control characters, since errors and request ids can quote a client."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def columns(rows: Sequence[Sequence[object]]) -> str:
    """Lays out a table with left-aligned columns, and a dash for None."""
    cells = [["-" if cell is None else safe(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=2)  # in ASCII, and so safe to print


def exit_on_broken_pipe(stream: TextIO) -> NoReturn:
    """Exits quietly, as other commands do when they are piped into `head`."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes again at exit
    sys.exit(128 + signal.SIGPIPE)
