"""`bulkhead incidents --state-dir`, and the records that it reads."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from bulkhead.actors.supervisor import records
from bulkhead.cli.main import main
from bulkhead.messages.faults import Incident
from bulkhead.messages.lifecycle import MAX_INCIDENTS

FORMAT_1 = Path(__file__).parent / "records/incident-format-1.json"
"""Servers have left records like this one. Never edit it: every later Bulkhead must read it."""

INCIDENT = records.read(FORMAT_1, Incident)


@pytest.fixture
def show(tmp_path, capsys):
    def show(*words, status=0):
        assert main(["incidents", "--state-dir", str(tmp_path), *words]) == status
        return capsys.readouterr()

    return show


def test_a_record_of_format_1_is_read_in_full(tmp_path, show):
    (tmp_path / "incidents").mkdir()
    shutil.copy(FORMAT_1, tmp_path / "incidents")
    stored = json.loads(FORMAT_1.read_text())
    assert json.loads(show(stored["id"], "--json").out).items() >= stored.items()
    described = show(stored["id"]).out
    assert all(f"\n{name}" in f"\n{described}" for name in stored)
    assert "rows 2, decode_rows 1" in described
    assert described.endswith(stored["traceback"])


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_gone_ends_a_command_quietly(tmp_path, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "bulkhead", "incidents", "--state-dir", tmp_path]
    env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with open(writer) as pipe:
        ended = subprocess.run(words, stdout=pipe, stderr=subprocess.PIPE, env=env)
    assert (ended.returncode, ended.stderr) == (128 + signal.SIGPIPE, b"")


def test_the_newest_records_are_kept_and_listed_oldest_first(tmp_path, show):
    assert (show().out, show("--json").out) == ("no incidents\n", "[]\n")
    ids = [f"20260101T000000-1-{number:04d}" for number in range(MAX_INCIDENTS + 2)]
    for name in ids:
        records.store_incident(str(tmp_path), replace(INCIDENT, id=name))
    assert [line.split()[0] for line in show().out.splitlines()] == ["id", *ids[2:]]
    assert show(ids[0], status=1).err == f"bulkhead incidents: there is no incident {ids[0]}\n"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b"", "cannot read"),
        (b"\xff", "cannot read"),
        (b'{"version": 1}', "missing required field"),
        (b'{"version": 2}', "has format 2"),
        (b'{"x": ' + b"[" * 100_000, "cannot read"),
    ],
    ids=["empty", "not-text", "incomplete", "newer", "deep"],
)
def test_a_bad_file_is_named_and_hides_no_other(tmp_path, show, text, complaint):
    records.store_incident(str(tmp_path), INCIDENT)
    (tmp_path / "incidents/0.json").write_bytes(text)
    out, err = show()
    assert INCIDENT.id in out
    assert "0.json" in err and complaint in err


@pytest.mark.parametrize("words", [[], [INCIDENT.id], ["--json"]])
def test_nothing_in_a_record_can_steer_the_terminal(tmp_path, show, words):
    text = "\x1b[2J\x9b\r\u202e\x07"
    spoiled = replace(INCIDENT, error=f"é{text}\nforged", requests=[text], traceback=text)
    records.store_incident(str(tmp_path), spoiled)
    lines = show(*words).out.split("\n")
    assert all(line.isprintable() and not line.startswith("forged") for line in lines)


def test_a_wrong_folder_is_not_a_clean_record(tmp_path, show):
    tmp_path.rmdir()
    assert "No such file" in show(status=1).err
