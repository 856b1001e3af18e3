"""`bulkhead chat`, in a pipe and at a terminal."""

import json
import os
import pty
import signal
import subprocess
from contextlib import contextmanager
from multiprocessing.connection import wait

from tests.server.agents import HELLO, KEY, metric, thinking
from tests.server.chats import whole
from tests.server.harness import BULKHEAD
from tests.server.streams import PATIENCE_S


def command(server, *flags, key=KEY, **body):
    words = ["chat", "--port", server.port, "--api-key", key, "--extra-body", json.dumps(body)]
    return [*BULKHEAD, *map(str, [*words, *flags])]


def piped(lines, words):
    done = subprocess.run(words, input=lines, capture_output=True, timeout=PATIENCE_S)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor, self._unread = process, descriptor, b""

    def type(self, keys):
        os.write(self._descriptor, keys)

    def read_past(self, text):
        while text not in self._unread:
            assert wait([self._descriptor], PATIENCE_S), self._unread
            self._unread += os.read(self._descriptor, 65536)
        before, _, self._unread = self._unread.partition(text)
        return before


@contextmanager
def at_a_terminal(words):
    """Returns at the first prompt."""
    ours, theirs = pty.openpty()
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    # A test run in the background ignores SIGINT, and its children would too.
    words = ["env", "--default-signal=INT", "TERM=dumb", *words]
    with subprocess.Popen(words, **ends) as process:
        os.close(theirs)
        try:
            terminal = Terminal(process, ours)
            terminal.read_past(b"\n> ")
            yield terminal
        finally:
            process.kill()
            os.close(ours)


def test_each_line_is_a_turn_until_the_conversation_is_cleared(agent_server):
    system = {"role": "system", "content": "Be brief."}
    fields = {"regex": "[a-z]{12}", "temperature": 0.5}
    first = whole(agent_server, messages=[system, *HELLO], **fields)
    history = [system, *HELLO, {"role": "assistant", "content": first.content}, *HELLO]
    second = whole(agent_server, messages=history, **fields)

    before = metric(agent_server, "sglang:prompt_tokens_total")
    flags = ("--system", system["content"], "--temperature", 0.5, "--seed", 1)
    words = command(agent_server, *flags, regex=fields["regex"])
    result = piped(b"Hello\n\nHello\n/clear\nHello", words)
    turns = [first, second, first]
    assert result == (0, "".join(f"{turn.content}\n" for turn in turns), "")
    read = metric(agent_server, "sglang:prompt_tokens_total") - before
    assert read == sum(turn.usage[0] for turn in turns)


def test_reasoning_is_kept_apart_and_controls_are_spelled_out(agent_server):
    reply = "<think>a\x1b[2Jb</think>c\x1b]0;d\x07\r\x9b\u202e\n\te\u00a0\u200d"
    assert piped(b"Hello \xff\n", command(agent_server, **thinking(reply))) == (
        0,
        "c\\x1b]0;d\\x07\\r\\x9b\\u202e\n\te\u00a0\u200d\n",
        "a\\x1b[2Jb\n",
    )


def test_a_refusal_ends_a_pipe(agent_server):
    for words, cause in [
        (command(agent_server, key="wrong"), "401"),
        (command(agent_server, "--top-p", 2), "top_p"),
    ]:
        status, output, errors = piped(b"Hello\nHello\n", words)
        assert (status, output, errors.count("\n")) == (1, "", 1)
        assert cause in errors and '{"error"' not in errors


def test_a_reader_that_has_had_enough_ends_it_quietly(agent_server):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command(agent_server, ignore_eos=True), **pipes) as process:
        process.stdout.close()
        _, errors = process.communicate(b"Hello\n", PATIENCE_S)
    assert (process.returncode, errors) == (128 + signal.SIGPIPE, b"")


def test_a_terminal_outlives_an_interrupt_and_a_failure(agent_server):
    endless = thinking("<think>hm</think>")
    endless["regex"] += "(la){99999}"
    words = command(agent_server, **endless, rid="typed")
    with at_a_terminal(words) as terminal:
        terminal.type(b"Hello\n")
        assert b"\x1b[2mh" in terminal.read_past(b"lala")
        terminal.process.send_signal(signal.SIGINT)
        terminal.read_past(b"[stopped]\r\n> ")
        agent_server.wait_for_idle()

        terminal.type(b"Again\n")
        terminal.read_past(b"lala")
        agent_server.post("/abort_request", rid="typed").raise_for_status()
        assert b"abort" in terminal.read_past(b"]\r\n> ")
        terminal.type(b"\x04")
        assert terminal.process.wait(PATIENCE_S) == 0
