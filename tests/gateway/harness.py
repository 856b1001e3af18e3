"""A real gateway on a loopback socket, with the test playing its peers and its clients."""

import json
import re
import socket
from contextlib import AsyncExitStack, asynccontextmanager, closing

import attrs
import h11
import trio

from bulkhead.actors.node.connections import ConnectionKeeper
from bulkhead.gateway.actor import GATEWAY
from bulkhead.gateway.held.journal import Arena
from bulkhead.gateway.http.exchange import BodyBudget
from bulkhead.gateway.http.server import HttpServer
from bulkhead.memfd import memfd_create
from bulkhead.messages.base import Role, pack
from bulkhead.messages.config import Config
from bulkhead.messages.faults import Interrupted, Verdict
from bulkhead.messages.lifecycle import Ready, ServerStatus, TakeOver
from bulkhead.messages.requests import Decoded, Encode, Encoded, Finish, Generate, Linked, Output
from bulkhead.testing import Peer, Stage, make_config, run_actor

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "hello"}]
LENGTH = Finish("length")
DEAD = 99
"""The epoch by which a gateway knows its predecessor."""


@attrs.frozen
class Answer:
    status: int
    headers: dict[str, str]
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        """The events of a stream, which must have ended properly."""
        *events, done, rest = self.body.split(b"\n\n")
        assert (done, rest) == (b"data: [DONE]", b"")
        assert all(event.startswith(b"data: ") and b"\n" not in event for event in events)
        return [json.loads(event.removeprefix(b"data: ")) for event in events]

    @property
    def named_events(self):
        """The events of a stream with `event:` lines, which must repeat each event's type."""
        pairs = re.findall(rb"event: (.*)\ndata: (.*)\n\n", self.body)
        assert b"".join(b"event: %b\ndata: %b\n\n" % pair for pair in pairs) == self.body
        events = [json.loads(data) for _, data in pairs]
        assert [event["type"] for event in events] == [name.decode() for name, _ in pairs]
        return events


class Caller:
    """A client that sends and reads in separate steps, so that a test can act between them."""

    def __init__(self, stream):
        self.stream = stream
        self._parser = h11.Connection(h11.CLIENT)
        self._head = None
        self._body = b""

    async def send(self, method, path, body=b"", headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = [*{"Host": "test", "Content-Length": str(len(data)), **dict(headers)}.items()]
        request = h11.Request(method=method, target=path, headers=headers)
        events = [request, h11.Data(data), h11.EndOfMessage()]
        await self.stream.send_all(b"".join(map(self._parser.send, events)))

    async def _read(self):
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(await self.stream.receive_some())
        if isinstance(event, h11.Response):
            self._head = event
        elif isinstance(event, h11.Data):
            self._body += event.data
        return event

    async def await_events(self, count):
        while self._body.count(b"\n\n") < count:
            await self._read()

    async def await_bytes(self, count):
        while len(self._body) < count:
            await self._read()

    async def answer(self):
        while not isinstance(await self._read(), h11.EndOfMessage):
            pass
        headers = {name.decode(): value.decode() for name, value in self._head.headers}
        answer, self._body = Answer(self._head.status_code, headers, self._body), b""
        if self._parser.their_state is h11.DONE:
            self._parser.start_next_cycle()
        return answer


class Killed(BaseException):
    """Ends the gateway from within, past all its handlers."""


@attrs.define
class RunningGateway:
    listener: socket.socket
    _config: Config
    _keeper: ConnectionKeeper
    _nursery: trio.Nursery
    _cleanup: AsyncExitStack
    _life: trio.CancelScope = attrs.field(factory=trio.CancelScope)
    dead: trio.Event = attrs.field(factory=trio.Event)
    stage: Stage = attrs.field(init=False)
    tokenizer: Peer = attrs.field(init=False)
    scheduler: Peer = attrs.field(init=False)

    @property
    def supervisor(self):
        return self.stage.supervisor

    @property
    def port(self):
        return self.listener.getsockname()[1]

    async def start(self):
        async def live(task_status):
            try:
                with self._keeper.attach() as descriptors, trio.CancelScope() as self._life:
                    async with run_actor(GATEWAY, self._config, descriptors=descriptors) as stage:
                        task_status.started(stage)
                        await trio.sleep_forever()
            except* Killed:
                pass
            self.dead.set()

        self.dead = trio.Event()
        self.stage = await self._nursery.start(live)
        await self.supervisor.expect(Ready)
        self.scheduler = self.stage.add_peer(Role.SCHEDULER)
        self.tokenizer = self.stage.add_peer(Role.TOKENIZER)
        self.tokenizer.send(Linked(self.scheduler.epoch))

    async def kill(self):
        self._life.cancel()
        await self.dead.wait()

    async def succeed(self, state="ready", **status):
        """Starts the next gateway, and returns its report. It then waits for a verdict."""
        await self.start()
        self.supervisor.send(TakeOver(DEAD), ServerStatus(state, pool_tokens=1024, **status))
        return await self.supervisor.expect(Interrupted)

    async def replace(self, state="ready"):
        await self.kill()
        report = await self.succeed(state)
        self.supervisor.send(Verdict(DEAD))
        return report

    async def connect(self):
        stream = await trio.open_tcp_stream("127.0.0.1", self.port)
        return Caller(await self._cleanup.enter_async_context(stream))

    async def post(self, path, body):
        """Returns without waiting for the answer."""
        caller = await self.connect()
        await caller.send("POST", path, body)
        return caller

    async def ask(self, method, path, body=b"", headers=()):
        caller = await self.connect()
        async with caller.stream:
            await caller.send(method, path, body, headers)
            return await caller.answer()

    async def until(self, path, holds):
        """The inbox and the socket are not ordered, so ask until a message has taken effect."""
        while not holds(answer := await self.ask("GET", path)):
            pass
        return answer

    async def enter(self, state, **status):
        self.supervisor.send(ServerStatus(state, **{"pool_tokens": 1024, **status}))
        await self.until("/status", lambda answer: answer.json["state"] == state)

    async def encode(self, tokens):
        asked = await self.tokenizer.expect(Encode)
        self.tokenizer.send(Encoded(asked.ticket, pack(tokens)))
        return asked.prompt

    async def submitted(self):
        return (await self.tokenizer.expect(Generate)).submit

    def produce(self, submit, texts, finish=None, *, start=0, cached=0):
        """Sends a token for each text, numbered from 100 by position. The last has the finish."""
        for position, text in enumerate(texts, start):
            end = finish if position == start + len(texts) - 1 else None
            output = Output(
                submit.id, submit.attempt, position, [100 + position], cached, end, text
            )
            self.tokenizer.send(Decoded([output]))


@asynccontextmanager
async def gateway(state="ready", **sections):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(ConnectionKeeper(listener)) as keeper,
        trio.fail_after(30),
    ):
        async with trio.open_nursery() as nursery, AsyncExitStack() as cleanup:
            gw = RunningGateway(listener, make_config(**sections), keeper, nursery, cleanup)
            await gw.start()
            if state is not None:
                await gw.enter(state)
            yield gw
            await gw.kill()


def http_server(handler):
    """The HTTP layer alone, for sockets that the test makes."""
    with open(memfd_create("journals")) as memory:
        return HttpServer(Arena(memory.fileno(), 2**14), handler, BodyBudget())


async def serve_socket(sock, server):
    await server.serve(server.connect(sock, sock.fileno()))
