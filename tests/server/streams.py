"""A completion that is read in the background, so that a test can act while it is open."""

import http.client
import json
import socket
import threading
from collections import defaultdict
from contextlib import suppress

PATIENCE_S = 120


class Stream:
    def __init__(self, port, body, headers=()):
        """Returns once the server has accepted or refused the request."""
        self.pieces = defaultdict(list)
        """For each choice, the text of each token's event."""
        self.finishes = {}
        self.usage = self.error = None
        self.done = False
        """The server ended it properly, be it with an error."""
        self._open = True
        self._changed = threading.Condition()
        prompt = body["prompt"]
        prompts = len(prompt) if isinstance(prompt[0], list) else 1
        self._choices = range(prompts * body.get("n", 1))

        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
        body = {"stream": True, "stream_options": {"include_usage": True}, **body}
        self._connection.request("POST", "/v1/completions", json.dumps(body), dict(headers))
        self._socket = self._connection.sock
        self.response = self._connection.getresponse()
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Hangs up."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._wait(lambda: not self._open)

    @property
    def tokens(self):
        """Of the choice that has the fewest."""
        return min(len(self.pieces.get(choice, ())) for choice in self._choices)

    @property
    def answer(self):
        """All that an undisturbed run must agree on."""
        return dict(self.pieces), self.finishes, self.usage and self.usage["completion_tokens"]

    def reach(self, tokens):
        self._wait(lambda: self.tokens >= tokens or not self._open)
        assert self.tokens >= tokens, f"the stream ended after {self.tokens} tokens: {self.error}"
        return self

    def advance(self, tokens):
        return self.reach(self.tokens + tokens)

    def wait_for_end(self):
        self._wait(lambda: not self._open)
        return self

    def finish(self):
        self.wait_for_end()
        assert (self.done, self.error) == (True, None)
        assert sorted(self.finishes) == list(self._choices)
        assert self.usage["completion_tokens"] == sum(map(len, self.pieces.values()))
        return self

    def _wait(self, holds):
        with self._changed:
            assert self._changed.wait_for(holds, PATIENCE_S), f"stuck at {self.tokens} tokens"

    def _read(self):
        try:
            with suppress(OSError, http.client.HTTPException):
                for line in self.response:
                    with self._changed:
                        self._take(line.removeprefix(b"data: ").strip())
                        self._changed.notify_all()
        finally:
            self._connection.close()
            with self._changed:
                self._open = False
                self._changed.notify_all()

    def _take(self, data):
        if data == b"[DONE]":
            self.done = True
        elif data.endswith(b"}"):  # neither a blank line, nor one that a hang-up has cut
            event = json.loads(data)
            self.error, self.usage = event.get("error"), event.get("usage")
            for choice in event.get("choices", ()):
                self.pieces[choice["index"]].append(choice["text"])
                if choice["finish_reason"]:
                    self.finishes[choice["index"]] = choice["finish_reason"], choice["matched_stop"]


class Undisturbed:
    """Checks streams that were cut off against a run of the same request that met no fault.

    A fault is certain to land in mid-stream only if the stream cannot end first. Such a stream is
    read until it has gone on past the fault, however late that is, and then closed.
    """

    def __init__(self, server, body):
        self._server, self.body = server, body
        self._pieces = {}

    def run(self, tokens):
        """Early, so that the reference owes nothing to KV that a fault has touched."""
        with self._server.stream(**{**self.body, "max_tokens": tokens}) as stream:
            # The last event lets go of any text that was held back.
            self._pieces = {choice: got[:-1] for choice, got in stream.finish().pieces.items()}
        return self

    def check(self, stream):
        """Event by event, so text that is let go too early or too late shows too."""
        stream.close()
        assert stream.error is None
        longest = max(map(len, stream.pieces.values()))
        if longest > len(self._pieces.get(0, ())):
            self.run(longest + 1)
        for choice, pieces in stream.pieces.items():
            assert pieces == self._pieces[choice][: len(pieces)]
