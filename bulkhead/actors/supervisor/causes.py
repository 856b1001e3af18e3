"""What a death was, and what usually lies behind one of its kind."""

import signal

from bulkhead.messages.base import Role
from bulkhead.messages.faults import Faulted, FaultKind

LIKELY_CAUSES = {
    FaultKind.ILLEGAL_ACCESS: "a kernel read or wrote outside its memory, or wrote to the weights",
    FaultKind.DEVICE_ASSERT: "a kernel's own check failed, most often on an index",
    FaultKind.DEVICE_ERROR: "the GPU or its driver failed; look for an Xid in the kernel's log",
    FaultKind.OUT_OF_MEMORY: "another program took memory, or a batch outgrew the measured peak",
    FaultKind.BAD_BATCH: "a bug in Bulkhead: the host refused a step before it was launched",
    FaultKind.EXCEPTION: "a bug in Bulkhead or in a library; see the traceback",
    FaultKind.HANG: "a kernel that does not end, or a deadlock",
    FaultKind.STOPPED: "the process was stopped from outside, by a signal or a debugger",
    FaultKind.KILL: "the process was killed from outside, by a person or for lack of host memory",
    FaultKind.CRASH: "native code ended the process",
    FaultKind.NAN: "activations overflowed (float16 is prone to it), or KV or weights are corrupt",
    FaultKind.COLLECTIVE: "the link between ranks failed, or one stalled without a report",
    FaultKind.NODE_LOST: "the machine or its supervisor went down, or the network to it did",
}

_WITHOUT_A_DEVICE = {
    FaultKind.ILLEGAL_ACCESS: "native code read or wrote outside its memory",
    FaultKind.DEVICE_ASSERT: "native code aborted the process",
    FaultKind.HANG: "a loop that does not end, or a deadlock",
}
_OF_STORAGE = {
    FaultKind.EXCEPTION: "the backend cannot be opened, or it or Bulkhead has a bug; see the error",
    FaultKind.HANG: "a disk or the backend's client holds up the whole process",
}

_BY_SIGNAL = {
    signal.SIGSEGV: FaultKind.ILLEGAL_ACCESS,
    signal.SIGBUS: FaultKind.ILLEGAL_ACCESS,
    signal.SIGABRT: FaultKind.DEVICE_ASSERT,
    signal.SIGKILL: FaultKind.KILL,
    signal.SIGTERM: FaultKind.KILL,
    signal.SIGINT: FaultKind.KILL,
    signal.SIGHUP: FaultKind.KILL,
}


def likely_cause(role: Role, kind: FaultKind) -> str:
    if role is Role.STORAGE and kind in _OF_STORAGE:
        return _OF_STORAGE[kind]
    if role not in (Role.EXECUTOR, Role.STANDBY) and kind in _WITHOUT_A_DEVICE:
        return _WITHOUT_A_DEVICE[kind]
    return LIKELY_CAUSES[kind]


def fault_of_exit(status: int) -> Faulted:
    """For a process that left no last words. A negative status is a signal."""
    if status >= 0:
        return Faulted(FaultKind.CRASH, f"exited with status {status}")
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    kind = next((kind for each, kind in _BY_SIGNAL.items() if each == -status), FaultKind.CRASH)
    return Faulted(kind, f"ended by {name}")
