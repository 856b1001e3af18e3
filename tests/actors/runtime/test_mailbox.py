import random
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest
import trio

from bulkhead.actors.runtime.mailbox import MAX_BATCH, MAX_BURST, Frame, Mailbox, Port
from bulkhead.actors.runtime.peers import PeerTable
from bulkhead.messages.base import SUPERVISOR_EPOCH, Role
from bulkhead.messages.inboxes import ToScheduler
from bulkhead.messages.lifecycle import PeerDown, PeerUp, Restart, Stop
from bulkhead.messages.requests import Cancel
from bulkhead.testing.stage import TIMEOUT_S


@pytest.fixture
def directory():
    with tempfile.TemporaryDirectory() as path:  # pytest's own is too long for a socket
        yield path


@pytest.fixture
def port(directory):
    with ExitStack() as ports:
        yield lambda epoch: ports.enter_context(Port(directory, epoch, ToScheduler))


async def receive(port, count):
    received = []
    with trio.fail_after(TIMEOUT_S):
        while len(received) < count:
            received += await port.receive()
    return received


async def test_no_wake_up_is_lost_when_each_message_waits_for_the_last(port):
    async def rally(own, other):
        for number in range(3000):
            own.send(other.epoch, Cancel(number))
            assert await receive_one(own) == Cancel(number)

    async def echo(own, other):
        for _ in range(3000):
            own.send(other.epoch, await receive_one(own))

    async def receive_one(own):
        [(_, message)] = await receive(own, 1)
        return message

    left, right = port(1), port(2)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rally, left, right)
        nursery.start_soon(trio.to_thread.run_sync, trio.run, echo, right, left)


async def test_floods_keep_each_links_order_while_receives_are_cancelled(port):
    inbox, rng, count = port(1), random.Random(0), 5000

    def flood(sender):
        for number in range(count):
            sender.send(1, Cancel(number))

    threads = [threading.Thread(target=flood, args=[port(epoch)]) for epoch in (2, 3, 4)]
    received = {2: [], 3: [], 4: []}
    for thread in threads:
        thread.start()
    with trio.fail_after(TIMEOUT_S):
        while sum(map(len, received.values())) < 3 * count:
            with trio.move_on_after(rng.choice([0, 1e-5, 1e-3])):
                burst = await inbox.receive()
                assert 0 < len(burst) <= MAX_BURST
                for sender, message in burst:
                    received[sender].append(message.id)
    for thread in threads:
        thread.join()
    assert list(received.values()) == [list(range(count))] * 3


async def test_mail_waits_for_an_inbox_that_is_not_bound_yet(port):
    sender = port(1)
    for number in range(3000):  # more than ZMQ would keep by default
        sender.send(2, Cancel(number))
    assert await receive(port(2), 3000) == [(1, Cancel(number)) for number in range(3000)]


async def test_last_words_leave_before_a_port_closes(directory, port):
    inbox = port(1)
    with Port(directory, 2, None) as sender:
        sender.send(1, Cancel(5))
    assert await receive(inbox, 1) == [(2, Cancel(5))]


async def test_a_message_outside_the_inboxs_union_is_an_error(port):
    inbox = port(1)
    port(2).send(1, Stop())
    with pytest.raises(msgspec.ValidationError):
        await receive(inbox, 1)


def test_forgetting_can_remove_the_dead_actors_socket(directory, port):
    port(2)
    port(1).forget(2, unlink=True)
    assert [path.name for path in Path(directory).iterdir()] == ["1"]


async def test_a_batch_keeps_each_links_order_in_few_frames(port):
    sender, first, count = port(1), port(2), 2 * MAX_BATCH + 1
    with port(3).proxy_inbox(4) as frames:
        with sender.batching():
            for number in range(count):
                with sender.batching():
                    sender.multicast([2, 4], Cancel(number))
        sender.multicast([2, 4], Cancel(count))
        assert await receive(first, count + 1) == [(1, Cancel(n)) for n in range(count + 1)]
        decode = msgspec.msgpack.Decoder(Frame[Cancel]).decode
        sizes = [1 + len(decode(frame).rest) for frame in await receive(frames, 4)]
    assert sizes == [MAX_BATCH, MAX_BATCH, 1, 1]


async def test_a_batch_leaves_when_its_block_fails_except_for_a_forgotten_actor(port):
    sender, alive, forgotten = port(1), port(2), port(3)
    with pytest.raises(KeyError), sender.batching():
        sender.multicast([2, 3], Cancel(0))
        sender.forget(3)
        raise KeyError
    sender.send(3, Cancel(1))
    assert await receive(alive, 1) == [(1, Cancel(0))]
    assert await receive(forgotten, 1) == [(1, Cancel(1))]


async def test_a_burst_is_bounded_however_large_its_frames(port):
    mailbox, supervisor, numbers = Mailbox(port(1)), port(SUPERVISOR_EPOCH), range(MAX_BURST + 1)
    supervisor.deliver(1, supervisor.frame(*map(Cancel, numbers)))
    bursts = [[message.id for message in await anext(mailbox)] for _ in range(2)]
    assert bursts == [[*numbers[:-1]], [MAX_BURST]]


def test_orders_are_encoded_as_the_servers_of_earlier_releases_expect(port):
    frame = port(7).frame
    assert frame(Stop()) == b"\x92\x07\x91\xa4Stop"
    assert frame(Restart(Role.GATEWAY)) == b"\x92\x07\x92\xa7Restart\xa7gateway"


def test_a_roster_holds_back_early_messages_and_drops_late_ones():
    peer_table, up, down = PeerTable(), PeerUp(Role.TOKENIZER, 4), PeerDown(Role.TOKENIZER, 4)
    assert peer_table.admit(4, Cancel(1)) == peer_table.admit(4, Cancel(2)) == []
    assert peer_table.admit(SUPERVISOR_EPOCH, up) == [up, Cancel(1), Cancel(2)]
    assert (peer_table.admit(4, Cancel(3)), peer_table.epochs(Role.TOKENIZER)) == ([Cancel(3)], [4])
    assert peer_table.admit(SUPERVISOR_EPOCH, down) == [down]
    assert (peer_table.admit(4, Cancel(4)), peer_table.epochs(Role.TOKENIZER)) == ([], [])
    assert peer_table.waiting == 0


async def test_a_reply_goes_to_the_peers_as_they_were_at_the_message(port):
    mailbox, supervisor, old, new = Mailbox(port(1)), port(SUPERVISOR_EPOCH), port(2), port(3)
    role = Role.TOKENIZER
    script = [PeerUp(role, 2), Cancel(1), PeerUp(role, 3), Cancel(2), Cancel(3)]
    for message in script:
        supervisor.send(1, message)

    async def forward(count):
        async for burst in mailbox:
            for message in burst:
                if isinstance(message, Cancel):
                    mailbox.send(role, message)
                if not (count := count - 1):
                    return

    await forward(len(script) - 1)  # leaves in the middle of a burst, which loses nothing
    await forward(1)
    assert [message.id for _, message in await receive(old, 3)] == [1, 2, 3]
    assert [message.id for _, message in await receive(new, 2)] == [2, 3]


async def test_leaving_a_burst_loses_no_message_that_was_held_back():
    class Replay:
        epoch = 1

        async def receive(self):
            return script.pop()

    up = PeerUp(Role.TOKENIZER, 2)
    script = [[(2, Cancel(1)), (2, Cancel(2)), (SUPERVISOR_EPOCH, up)]]
    mailbox = Mailbox(Replay())
    assert [next(await anext(mailbox)) for _ in range(3)] == [up, Cancel(1), Cancel(2)]
