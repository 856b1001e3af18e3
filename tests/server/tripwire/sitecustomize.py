"""Kills an executor on the CPU in mid-transfer, when a test makes $TRIPWIRES/PID-THREAD."""

import ctypes
import os
import signal
import threading

copy = ctypes.memmove


def copy_and_check(*piece):
    copy(*piece)
    if os.path.exists(f"{os.environ['TRIPWIRES']}/{os.getpid()}-{threading.current_thread().name}"):
        os.kill(os.getpid(), signal.SIGKILL)


ctypes.memmove = copy_and_check
