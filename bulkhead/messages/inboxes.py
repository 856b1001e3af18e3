"""What each actor accepts. Anything else fails to decode."""

from typing import TypeAlias

from bulkhead.messages.faults import Faulted, Inject, Interrupted, NonFiniteSeen, Resumed, Verdict
from bulkhead.messages.lifecycle import (
    Drained,
    Heartbeat,
    IncidentsChanged,
    MakeWay,
    PeerDown,
    PeerUp,
    Promote,
    Ready,
    Restart,
    ServerStatus,
    Shutdown,
    StartRefused,
    Stop,
)
from bulkhead.messages.requests import (
    CacheFlushed,
    Cancel,
    Decoded,
    Detokenize,
    Detokenized,
    Encode,
    Encoded,
    EncodeRefused,
    FlushCache,
    Generate,
    Linked,
    Load,
    Sampled,
    Submit,
)
from bulkhead.messages.steps import Compile, Compiled, Step, StepFinished, Verified, Verify

ToGateway: TypeAlias = (
    PeerUp
    | PeerDown
    | Linked
    | Encoded
    | EncodeRefused
    | Decoded
    | Detokenized
    | CacheFlushed
    | Load
    | Verdict
    | ServerStatus
    | IncidentsChanged
    | Shutdown
    | MakeWay
)
ToTokenizer: TypeAlias = PeerUp | PeerDown | Encode | Detokenize | Generate | Cancel | Sampled
ToScheduler: TypeAlias = (
    PeerUp | PeerDown | Submit | Cancel | FlushCache | StepFinished | Verified | Compiled | Verdict
)
ToExecutor: TypeAlias = PeerUp | PeerDown | Promote | Verify | Compile | Step | Inject
ToSupervisor: TypeAlias = (
    Ready
    | StartRefused
    | Heartbeat
    | Faulted
    | Interrupted
    | Resumed
    | NonFiniteSeen
    | Inject
    | Drained
    | Restart
    | Stop
)
