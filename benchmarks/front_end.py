"""Whether one tokenizer and one gateway keep up with the tokens of many replicas.

    python -m benchmarks.front_end [--rate 250000] [--replicas 8] [--streams 256]

Both are the real processes. This script plays the schedulers, which send a token for every stream
at the given rate whether or not the front end keeps up, and the clients, which stream chats. The
lag is the time from the last step to the last client's last byte.
"""

import argparse
import os
import resource
import select
import socket
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

import attrs
import msgspec
import trio
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.gateway import cpu_seconds
from benchmarks.shapes import TOKENIZER
from bulkhead.actors.node.processes import Processes, listen
from bulkhead.actors.runtime.mailbox import Port
from bulkhead.config import options
from bulkhead.messages.base import SUPERVISOR_EPOCH, Message, Role
from bulkhead.messages.config import Config
from bulkhead.messages.inboxes import ToScheduler, ToSupervisor
from bulkhead.messages.lifecycle import PeerUp, Ready, ServerStatus
from bulkhead.messages.nodes import Spawn
from bulkhead.messages.requests import Finish, Output, Sampled, Submit
from bulkhead.testing import make_config

EPOCHS = {Role.GATEWAY: 1, Role.TOKENIZER: 2}
FIRST_SCHEDULER = 3
STEPS = 600
PATIENCE_S = 60
PROSE = Path(__file__).parents[1] / "docs" / "fault-tolerance.md"


@attrs.frozen
class FrontEnd:
    port: int
    pids: dict[Role, int]
    schedulers: list[Port[Message]]

    def cpu_seconds(self) -> dict[Role, float]:
        return {role: cpu_seconds(pid) for role, pid in self.pids.items()}


@asynccontextmanager
async def front_end(config: Config) -> AsyncIterator[FrontEnd]:
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="bulkhead-"))
        listener = stack.enter_context(listen(config.gateway))
        supervisor = stack.enter_context(Port[Message](directory, SUPERVISOR_EPOCH, ToSupervisor))
        processes = stack.enter_context(closing(Processes(directory, listener)))
        for role, epoch in EPOCHS.items():
            processes.spawn(Spawn(role, epoch, config))
        pids = {role: await processes.start(epoch) or 0 for role, epoch in EPOCHS.items()}
        await receive(supervisor, Ready, len(EPOCHS))
        peers = [PeerUp(role, epoch) for role, epoch in EPOCHS.items()]
        schedulers = []
        for replica in range(config.parallelism.replicas):
            port = Port[Message](directory, FIRST_SCHEDULER + replica, ToScheduler)
            schedulers.append(stack.enter_context(port))
            peers.append(PeerUp(Role.SCHEDULER, port.epoch, replica=replica))
        for peer in peers:
            supervisor.multicast({*EPOCHS.values()} - {peer.epoch}, peer)
        supervisor.send(EPOCHS[Role.GATEWAY], ServerStatus("ready"))
        await trio.sleep(0.5)  # or the first replica to be linked would get more than its share
        yield FrontEnd(listener.getsockname()[1], pids, schedulers)


async def receive(port: Port[Message], kind: type[Message], count: int) -> list[Message]:
    found: list[Message] = []
    with trio.fail_after(PATIENCE_S):
        while len(found) < count:
            found += [message for _, message in await port.receive() if isinstance(message, kind)]
    return found


def open_chat(port: int, number: int) -> socket.socket:
    chat = {"messages": [{"role": "user", "content": str(number)}], "max_tokens": STEPS}
    body = msgspec.json.encode(chat | {"stream": True})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    client = socket.create_connection(("127.0.0.1", port))
    client.sendall(f"{head}\r\n\r\n".encode() + body)
    return client


def count_events(clients: list[socket.socket]) -> int:
    """Reads every stream to its end. It parses nothing, so that one core keeps up."""
    events, streaming = 0, len(clients)
    with closing(select.epoll()) as poll:
        for client in clients:
            poll.register(client, select.EPOLLIN)
        while streaming:
            ready = poll.poll(PATIENCE_S)
            assert ready, f"{streaming} streams did not end"
            for descriptor, _ in ready:
                data = os.read(descriptor, 1 << 20)
                assert data and b'{"error"' not in data, data
                events += data.count(b'"choices"')
                streaming -= data.endswith(b"\r\n0\r\n\r\n")
            time.sleep(0.002)  # fewer and larger reads
    return events


def steps_of(port: Port[Message], submits: list[Message], prose: list[int]) -> list[bytes]:
    """Encodes a replica's steps beforehand. Each stream reads the prose from its own offset."""
    ids = [submit.id for submit in submits if isinstance(submit, Submit)]
    frames = []
    for step in range(STEPS):
        end = Finish("length") if step == STEPS - 1 else None
        tokens = ([prose[(7 * row + step) % len(prose)]] for row in range(len(ids)))
        outputs = [
            Output(id, 0, step, own, finish=end) for id, own in zip(ids, tokens, strict=True)
        ]
        frames.append(port.frame(Sampled(outputs)))
    return frames


async def measure(name: str, config: Config, prose: list[int], rate: int) -> None:
    streams, replicas = config.limits.max_running_requests, config.parallelism.replicas
    async with front_end(config) as server, trio.open_nursery() as nursery:
        clients = [open_chat(server.port, number) for number in range(streams * replicas)]
        steps = [
            steps_of(port, await receive(port, Submit, streams), prose)
            for port in server.schedulers
        ]
        sent_at = began = trio.current_time()

        async def send_steps() -> None:
            nonlocal sent_at
            for turn in range(STEPS * replicas):
                step, replica = divmod(turn, replicas)
                await trio.sleep_until(began + turn * streams / rate)
                server.schedulers[replica].deliver(EPOCHS[Role.TOKENIZER], steps[replica][step])
            sent_at = trio.current_time()

        before, tokens = server.cpu_seconds(), STEPS * len(clients)
        nursery.start_soon(send_steps)
        events = await trio.to_thread.run_sync(count_events, clients)
        ended = trio.current_time()
        spent = {role: seconds - before[role] for role, seconds in server.cpu_seconds().items()}
        costs = ", ".join(f"{role} {1e6 * seconds / tokens:.1f}" for role, seconds in spent.items())
        print(
            f"{name}: {tokens / (ended - began):,.0f} tokens/s, a lag of "
            f"{1000 * (ended - sent_at):.0f} ms, {tokens / events:.1f} tokens an event; "
            f"CPU microseconds a token: {costs}",
            flush=True,
        )
        for client in clients:
            client.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rate", type=options.positive, default=250_000, help="tokens a second")
    parser.add_argument("--replicas", type=options.positive, default=8)
    parser.add_argument("--streams", type=options.positive, default=256, help="of each replica")
    flags = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    folder = snapshot_download(TOKENIZER, allow_patterns=["tokenizer*.json"])
    prose = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(PROSE.read_text()).ids
    for name, reasoning_parser in ("plain", None), ("with a reasoning parser", "qwen3"):
        config = make_config(
            model={"vocab_size": 49152},
            limits={"max_running_requests": flags.streams, "context_length": 2 * STEPS},
            tokenizer={"folder": folder, "reasoning_parser": reasoning_parser},
            parallelism={"replicas": flags.replicas},
        )
        trio.run(measure, name, config, prose, flags.rate)


if __name__ == "__main__":
    main()
