"""One HTTP request and its reply. h11 parses; the limits and the time-outs are ours."""

from collections.abc import Sequence
from http import HTTPStatus
from urllib.parse import unquote

import h11
import msgspec
import trio

from bulkhead.gateway.errors import HttpError
from bulkhead.gateway.wire import Wire

MAX_HEAD_BYTES = 64 * 1024
MAX_BODY_BYTES = 16 * 1024 * 1024
HEAD_TIMEOUT_S = 75.0
"""Also how long a connection may idle: longer than the 60 s of common proxies, so that they close
first and never send a request into a closing connection."""

BODY_TIMEOUT_S = 120.0
LAST_CALL_S = 0.5
"""How long a connection that is to be closed still waits for a request that may be on its way."""


class Exchange:
    """Any task may write the reply, and writing never waits."""

    def __init__(self, wire: Wire, parser: h11.Connection) -> None:
        self.method = ""
        self.path = ""
        self.headers: dict[bytes, bytes] = {}
        """By lower-case name."""
        self.body = bytearray()
        self.begun = False
        self.ended = False
        self._wire = wire
        self._parser = parser
        self._chunked = False
        self._last = False
        self._idling = trio.CancelScope()

    @property
    def congested(self) -> bool:
        return self._wire.congested

    def make_last(self) -> None:
        """Asks the client to send no more on this connection, unless the reply has begun."""
        self._last = True
        self._idling.deadline = trio.current_time() + LAST_CALL_S

    async def read(self) -> bool:
        """Reads the whole request. False if the client left or idled instead of sending one."""
        try:
            if not await self._read_head():
                return False
            await self._read_body()
        except h11.RemoteProtocolError as error:
            raise HttpError(error.error_status_hint, f"bad HTTP: {str(error)[:200]}") from None
        except trio.TooSlowError:
            if not self.method and not self._parser.trailing_data[0]:
                return False
            raise HttpError(408, "the request took too long to arrive") from None
        return True

    async def _next_event(self) -> object:
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(await self._wire.read())
        return event

    async def _read_head(self) -> bool:
        head = None
        with trio.fail_after(HEAD_TIMEOUT_S), self._idling:
            head = await self._next_event()
        if not isinstance(head, h11.Request):
            return False
        self.method = head.method.decode()
        self.path = unquote(head.target.partition(b"?")[0].decode())
        self.headers = dict(head.headers)
        # h11 limits only a head that is still incomplete.
        size = len(head.target) + sum(len(name) + len(value) for name, value in head.headers)
        if size > MAX_HEAD_BYTES:
            raise HttpError(431, f"the headers are larger than {MAX_HEAD_BYTES} bytes")
        if b"content-length" in self.headers and b"transfer-encoding" in self.headers:
            raise HttpError(400, "bad HTTP: both Content-Length and Transfer-Encoding")
        return True

    async def _read_body(self) -> None:
        _check_body_size(int(self.headers.get(b"content-length", 0)))
        if self._parser.they_are_waiting_for_100_continue:
            go_on = h11.InformationalResponse(status_code=100, headers=[], reason="Continue")
            self._wire.write(self._parser.send(go_on))
        with trio.fail_after(BODY_TIMEOUT_S):
            while isinstance(event := await self._next_event(), h11.Data):
                self.body += event.data
                _check_body_size(len(self.body))

    def respond(
        self, content: object, status: int = 200, headers: Sequence[tuple[str, str]] = ()
    ) -> None:
        """A whole reply, in JSON; or an empty one, if `content` is None."""
        body = b"" if content is None else msgspec.json.encode(content)
        described = [("Content-Type", "application/json")] if body else []
        data = self._head(status, [*described, ("Content-Length", str(len(body))), *headers])
        if self.method != "HEAD":
            data += self._parser.send(h11.Data(body))
        self._end(data)

    def refuse(self, error: HttpError) -> None:
        if self.begun:  # too late for a status, but a cut connection is never taken for success
            self._wire.drop()
            return
        self._last |= self._parser.their_state is not h11.DONE  # the rest will not be read
        self.respond(error.body, error.status, error.headers)

    def begin_stream(self) -> None:
        self._chunked = self._parser.their_http_version != b"1.0"
        headers = [
            ("Content-Type", "text/event-stream; charset=utf-8"),
            ("Cache-Control", "no-cache"),
            ("X-Accel-Buffering", "no"),
        ]
        self._wire.write(self._head(200, headers))

    def stream(self, data: bytes) -> None:
        """`data` is not empty. It is framed here, because h11 would double the cost of a token."""
        self._wire.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def end_stream(self, data: bytes) -> None:
        self._end(self._parser.send(h11.Data(data)))

    def _head(self, status: int, headers: list[tuple[str, str]]) -> bytes:
        self.begun = True
        reason = HTTPStatus(status).phrase
        if self._last:
            headers = [*headers, ("Connection", "close")]
        return self._parser.send(h11.Response(status_code=status, headers=headers, reason=reason))

    def _end(self, data: bytes) -> None:
        self._wire.write(data + self._parser.send(h11.EndOfMessage()))
        self.ended = True
        self._wire.wake()

    async def written(self) -> None:
        """Waits until the kernel has the whole reply. Is cancelled if the client leaves first."""
        if not self.ended:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch)
                await self._wire.flush()
                while not self.ended:
                    await self._wire.sleep()
                    await self._wire.flush()
                nursery.cancel_scope.cancel()
        await self._wire.flush()

    async def _watch(self) -> None:
        """Only a read shows that the client has gone. What it reads is a pipelined request."""
        pipelined = len(self._parser.trailing_data[0])
        while pipelined <= MAX_HEAD_BYTES + MAX_BODY_BYTES and (data := await self._wire.read()):
            self._parser.receive_data(data)
            pipelined += len(data)
        self._wire.drop()


def _check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HttpError(413, f"the body is larger than {MAX_BODY_BYTES} bytes")
