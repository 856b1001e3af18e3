"""The supervisor's side of a fork server: starts it, asks it for children, and replaces it."""

import ctypes
import functools
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import IO

import msgspec
import trio

from bulkhead.actors.runtime.fork_server import BECOME, FORK
from bulkhead.actors.runtime.process import prctl, process_state
from bulkhead.memfd import memfd_create
from bulkhead.messages.config import Config

log = logging.getLogger(__name__)

PROGRAM = "bulkhead.actors.runtime.fork_server"
ALL_STEPS = 99
FORK_S = 20.0
"""A fork takes milliseconds. This is how long a stuck one can delay the supervisor's exit."""
ATTEMPTS = 2
"""A fork server's death fails a start only if the next one dies too."""

PR_SET_CHILD_SUBREAPER, PR_GET_CHILD_SUBREAPER = 36, 37


class ForkServer:
    """Makes processes that run `module`, as children of this one. The constructor starts nothing.

    Its methods must be called on one thread, with which the fork server dies.
    """

    def __init__(self, module: str, config: Config, env: dict[str, str] | None = None) -> None:
        self._module, self._config, self._env = module, config, env
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._has_forked = False
        self._turn = trio.Lock()

    async def fork(self) -> tuple[int, socket.socket]:
        """Returns a child's id, and the socket that is its standard input. Raises `OSError`.

        If it is cancelled, there is no child.
        """
        async with self._turn:
            for _ in range(ATTEMPTS):
                process, requests = self._running or self._start()
                with suppress(ConnectionError, trio.TooSlowError):
                    await _read(requests, socket.MSG_PEEK)  # it has preloaded
                    with trio.CancelScope(shield=True), trio.fail_after(FORK_S):
                        forked = await _fork(requests)
                    if can_adopt():
                        self._has_forked = True
                    else:  # it has become the child, which `Popen` must leave to the caller to reap
                        requests.close()
                        self._running, process.returncode = None, 0
                    return forked
                self.close()
        raise OSError(f"the fork server of {self._module} died {ATTEMPTS} times")

    def replace_if_dead(self) -> None:
        """Has a new fork server preload before a fault needs it. A stopped one counts as dead."""
        if self._running is None or process_state(pid := self._running[0].pid) not in "TZ":
            return
        if self._turn.locked():  # `fork` replaces it
            os.kill(pid, signal.SIGKILL)
            return
        had_forked = self._has_forked
        self.close()
        log.warning("the fork server of %s has died", self._module)
        if had_forked:  # or one that dies as it preloads would be started for ever
            with suppress(OSError):  # `fork` tries again
                self._start()

    def close(self) -> None:
        if self._running is not None:
            (process, requests), self._running, self._has_forked = self._running, None, False
            requests.close()
            os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # it is stuck in the kernel
                process.wait(timeout=FORK_S)

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        requests, theirs = socket.socketpair()
        with theirs, encoded_file(self._config) as config:
            arguments = ALL_STEPS, config.fileno(), self._module, os.getpid()
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", PROGRAM, *map(str, arguments)],
                stdin=theirs.fileno(),
                env=self._env,
                pass_fds=[config.fileno()],
                start_new_session=True,
            )
        self._running = process, requests
        return self._running


def encoded_file(value: msgspec.Struct) -> IO[bytes]:
    """An anonymous file with a value that may not fit in a socket's buffer."""
    file = open(memfd_create("bulkhead-launch"), "r+b")  # noqa: SIM115
    file.write(msgspec.msgpack.encode(value))
    file.seek(0)
    return file


async def _fork(requests: socket.socket) -> tuple[int, socket.socket]:
    stdin, theirs = socket.socketpair()
    try:
        with _ADOPTION.enabled() if can_adopt() else nullcontext():
            with theirs:
                socket.send_fds(requests, [FORK if can_adopt() else BECOME], [theirs.fileno()])
            return int(await _read(stdin)), stdin
    except BaseException:
        stdin.close()
        raise


async def _read(connection: socket.socket, flags: int = 0) -> bytes:
    await trio.lowlevel.wait_readable(connection)
    if not (data := connection.recv(32, flags)):
        raise ConnectionResetError
    return data


@functools.cache
def can_adopt() -> bool:
    """Whether the kernel has subreapers. Older sandboxes and emulators, such as gVisor, do not."""
    try:
        prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(ctypes.c_int()))
    except OSError:
        log.warning("this kernel has no subreapers, so actors are not forked, and restart slowly")
        return False
    return True


class _Adoption:
    """Makes this process a subreaper, which adopts its descendants' orphans, only during forks.

    At other times it would collect zombies: a killed executor's compilers, or in an `Engine`
    whatever the rest of the program leaves.
    """

    def __init__(self) -> None:
        self._lock, self._forks, self._before = threading.Lock(), 0, ctypes.c_int()

    @contextmanager
    def enabled(self) -> Iterator[None]:
        with self._lock:
            if not self._forks:
                prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(self._before))
                prctl(PR_SET_CHILD_SUBREAPER, 1)
            self._forks += 1
        try:
            yield
        finally:
            with self._lock:
                self._forks -= 1
                if not self._forks:
                    prctl(PR_SET_CHILD_SUBREAPER, self._before.value)


_ADOPTION = _Adoption()
