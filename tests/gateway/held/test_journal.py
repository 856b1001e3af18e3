"""A writer is stopped at each of its lines in turn, and its successor must find whole journals."""

import itertools
import os
import socket
import sys

import msgspec
import pytest

from bulkhead.gateway.held.journal import BLOCK_BYTES, Arena, Kind
from bulkhead.gateway.held.socket_counts import CountedIo, written_by_kernel
from bulkhead.memfd import memfd_create

BYTES = msgspec.msgpack.Decoder(list[bytes])
BLOCKS = 16


class Killed(BaseException):
    pass


@pytest.fixture
def memory():
    with open(memfd_create("journals")) as file:
        yield file.fileno()


def survives(work, lines):
    """Runs `work` for at most so many lines of the gateway's code."""
    left = itertools.count(lines, -1)

    def trace(frame, event, _):
        if event == "line" and "/bulkhead/gateway/" in frame.f_code.co_filename and not next(left):
            raise Killed
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except Killed:
        return False
    finally:
        sys.settrace(before)
    return True


def test_a_successor_finds_the_state_before_or_after_each_change(memory):
    small, large, exact = b"a" * 10, b"b" * (2 * BLOCK_BYTES), b"c" * (BLOCK_BYTES - 43)
    states = [
        {},
        {1: []},
        {1: [small]},
        {1: [small], 2: [exact]},
        {1: [small, large], 2: [exact]},
        {1: [small, large], 2: [exact, small]},
        {1: [large, small], 2: [exact, small]},
        {1: [large, small]},
    ]

    def work():
        (first := arena.create(Kind.CONNECTION, 1)).append(small)
        second = arena.create(Kind.CONNECTION, 2, exact)
        first.append(large)
        second.append(small)
        arena.create(Kind.CONNECTION, 1, large, small)
        first.delete()
        second.delete()

    seen = []
    for lines in itertools.count():
        os.ftruncate(memory, 0)
        arena = Arena(memory, BLOCKS)
        finished = survives(work, lines)
        journals = (successor := Arena(memory, BLOCKS)).inherit(Kind.CONNECTION)
        state = {key: journal.read(BYTES) for key, journal in journals.items()}
        seen.append(states.index(state))
        for key, journal in journals.items():
            journal.append(large)
            assert journal.read(BYTES) == [*state[key], large]
        for journal in journals.values():
            journal.delete()
        assert successor.free_blocks == BLOCKS
        if finished:
            break
    assert seen == sorted(seen) and set(seen) == set(range(len(states)))


def test_a_full_arena_breaks_only_the_journal_that_does_not_fit(memory):
    arena = Arena(memory, BLOCKS, reserved=2)
    modest, greedy = (arena.create(Kind.CONNECTION, key, b"a") for key in (1, 2))
    for journal, size in (greedy, 13 * BLOCK_BYTES), (greedy, 1), (modest, BLOCK_BYTES):
        journal.append(b"b" * size)
    found = Arena(memory, BLOCKS).inherit(Kind.CONNECTION).values()
    assert [(journal.broken, journal.count) for journal in found] == [(False, 2), (True, 1)]


def test_a_successor_knows_what_the_last_system_call_did(memory):
    def work():
        journal.append(io.receive(ours, journal))
        send = io.sender(ours, journal)
        send(b"first")
        send(b"second")

    for lines in itertools.count():
        os.ftruncate(memory, 0)
        io = CountedIo(arena := Arena(memory, BLOCKS))
        journal = arena.create(Kind.CONNECTION, 1)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.sendall(b"request\0")
            theirs.shutdown(socket.SHUT_WR)
            finished = survives(work, lines)
            ours.shutdown(socket.SHUT_WR)
            [found] = (arena := Arena(memory, BLOCKS)).inherit(Kind.CONNECTION).values()
            unjournaled = [data for _, data in CountedIo(arena).settle([found])]
            assert b"".join([*found.read(BYTES), *unjournaled, ours.recv(99)]) == b"request\0"
            assert found.number == len(theirs.recv(99))
        if finished:
            break


def test_a_socket_whose_bytes_the_kernel_does_not_count_is_known():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert written_by_kernel(ours) is None
