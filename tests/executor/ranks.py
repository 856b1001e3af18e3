"""`Engine` with several ranks. It is itself the last; the others are threads or processes."""

import os
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from unittest import mock

import msgspec
import torch
from msgspec.structs import replace

from bulkhead.actors.executor.matchers import Matchers
from bulkhead.actors.executor.worker import Job, Worker
from bulkhead.actors.quorum import Quorum
from bulkhead.gpu.collectives import Collectives, open_store, reach_store
from bulkhead.gpu.startup import Startup
from bulkhead.messages.config import Config
from bulkhead.messages.inboxes import ToExecutor, ToScheduler
from bulkhead.messages.lifecycle import Rendezvous
from tests.executor import engine

LOOPBACK = "127.0.0.1"


def joining(config, place):
    return lambda: Collectives(config, reach_store(place), LOOPBACK)


class Peer:
    def __init__(self, config, place):
        self.prepared = Startup(config, join=joining(config, place)).load()
        self.prepared.pool.protect(writable=True)
        self._worker = Worker(self.prepared, Matchers(config))

    def answer(self, message):
        return self._worker.launch(Job(message))()


class PeerProcess:
    """NCCL needs these. It runs this file."""

    def __init__(self, config, place):
        command = [sys.executable, "-m", __name__]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._to = Connection(os.dup(self.process.stdin.fileno()))
        self._from = Connection(os.dup(self.process.stdout.fileno()))
        self._to.send_bytes(msgspec.msgpack.encode((config, place)))

    def answer(self, message):
        self._to.send_bytes(msgspec.msgpack.encode(message))
        return msgspec.msgpack.decode(self._from.recv_bytes(), type=ToScheduler)


class Line(ThreadPoolExecutor):
    """A rank's thread. Its errors are shown at once, since they leave the others waiting."""

    def run(self, function, *arguments):
        def call():
            try:
                with torch.inference_mode():
                    return function(*arguments)
            except Exception:
                traceback.print_exc()
                raise

        return self.submit(call)


class Ranks(engine.Engine):
    def __init__(self, config, kind=Peer):
        *others, last = (replace(config, rank=rank) for rank in range(config.parallelism.ranks))
        self._store, place = open_store(LOOPBACK)
        self._lines = [Line(1) for _ in others]
        starts = [
            line.run(kind, each, place) for line, each in zip(self._lines, others, strict=True)
        ]
        with mock.patch.object(engine, "Startup", partial(Startup, join=joining(last, place))):
            super().__init__(last)
        self.peers = [each.result() for each in starts]
        self._launch_own, self._worker.launch = self._worker.launch, self._launch

    def _launch(self, job):
        pairs = zip(self._lines, self.peers, strict=True)
        theirs = [line.run(peer.answer, job.work) for line, peer in pairs]
        ours = self._launch_own(job)

        def merged():
            quorum = Quorum(len(theirs) + 1)
            *early, whole = map(quorum.hear, [*(each.result() for each in theirs), ours()])
            assert not any(early)
            return whole

        return merged


if __name__ == "__main__":
    orders, answers = Connection(0), Connection(os.dup(1))
    os.dup2(2, 1)
    with torch.inference_mode():
        peer = Peer(*msgspec.msgpack.decode(orders.recv_bytes(), type=tuple[Config, Rendezvous]))
        while True:
            order = msgspec.msgpack.decode(orders.recv_bytes(), type=ToExecutor)
            answers.send_bytes(msgspec.msgpack.encode(peer.answer(order)))
