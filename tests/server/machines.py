"""Two machines on one: network namespaces with a cable between them, and no route elsewhere."""

import ctypes
import os
import secrets
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.server.harness import until

ADDRESSES = "10.0.0.1", "10.0.0.2"
CLONE_NEWNET = 0x40000000


def ip(*words):
    return subprocess.run(["ip", *words], capture_output=True, text=True, check=True).stdout


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


class Machines:
    def __init__(self):
        self.names = [f"bulkhead-test-{secrets.token_hex(4)}" for _ in ADDRESSES]

    @contextmanager
    def on(self, machine):
        """The sockets that this thread opens meanwhile are there, and the processes it starts."""
        with (
            open("/proc/thread-self/ns/net") as before,
            open(f"/run/netns/{self.names[machine]}") as there,
        ):
            _enter(there)
            try:
                yield
            finally:
                _enter(before)

    def connect(self):
        first, second = self.names
        ends = "name", "cable", "type", "veth", "peer", "name", "cable", "netns", second
        ip("-n", first, "link", "add", *ends)
        for name, address in zip(self.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "lo", "up")
            ip("-n", name, "link", "set", "cable", "up")

    def set_cable(self, state):
        ip("-n", self.names[1], "link", "set", "cable", state)


def _remove(name):
    """With whatever the test has left running in it."""

    def is_empty():
        pids = set(map(int, ip("netns", "pids", name).split())) - {os.getpid()}
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids

    try:
        until(is_empty, "a namespace's processes to end")
    finally:
        ip("netns", "delete", name)


@pytest.fixture
def machines():
    machines, give_up = Machines(), pytest.fail if os.environ.get("CI") else pytest.skip
    if not shutil.which("ip"):
        give_up("needs iproute2")
    with ExitStack() as namespaces:
        try:
            for name in machines.names:
                ip("netns", "add", name)
                namespaces.callback(_remove, name)
            machines.connect()
        except subprocess.CalledProcessError as error:
            give_up(f"needs root, to make network namespaces: {error.stderr.strip()}")
        yield machines
