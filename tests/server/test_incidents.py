"""Each fault is reported once in each place, and never with what a client wrote."""

import json
import stat

from tests.server import tiny

SECRET = "the password is swordfish"


def test_a_fault_leaves_a_log_line_a_record_and_an_entry(server):
    with server.stream(**tiny.request(1, prompt=SECRET, rid="mine")) as stream:
        stream.reach(4)
        with server.recording() as incidents:
            server.inject("exception")
    [incident] = incidents
    expected = {
        "version": 1,
        "actor": "executor",
        "rank": 0,
        "kind": "exception",
        "error": "RuntimeError: an injected exception",
        "action": "the standby takes over",
        "requests": ["mine"],
        "crash_dump": None,
    }
    assert {name: incident[name] for name in expected} == expected
    assert (incident["batch"]["rows"], incident["batch"]["decode_rows"]) == (1, 1)
    assert incident["step"] > 0 and incident["stall_ms"] > 0
    assert incident["likely_cause"] and "injection.py" in incident["traceback"]

    [line] = [line for line in server.log.splitlines() if incident["id"] in line]
    assert incident["error"] in line and incident["action"] in line

    path = server.state_dir / "incidents" / f"{incident['id']}.json"
    server.until(lambda: path.exists() and json.loads(path.read_text()) == incident, "the record")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "swordfish" not in path.read_text() + server.log
