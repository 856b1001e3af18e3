"""`bulkhead warm`: compiles a configuration's kernels in a child process."""

import time

import msgspec

from bulkhead.actors.executor.compilation import compile_every_rank
from bulkhead.actors.runtime.process import configure_logging
from bulkhead.actors.supervisor.incidents import fault_of_exit
from bulkhead.config import credentials
from bulkhead.config.args import ServerArgs
from bulkhead.config.resolve import resolve
from bulkhead.messages.base import Role
from bulkhead.messages.config import StartError


def warm(args: ServerArgs) -> int:
    """Warming reads no weights, and needs only the GPU memory of one step."""
    configure_logging(Role.SUPERVISOR, args.log_level)
    config, started = resolve(msgspec.structs.replace(args, load_format="dummy")), time.monotonic()
    if (config.executor.device, config.executor.attention_backend) == ("cpu", "torch"):
        print("There is nothing to compile for the torch backend on a CPU.")
        return 0
    credentials.withhold_keys_from_children()
    if status := compile_every_rank(config):
        ending = fault_of_exit(status).error
        raise StartError(f"the kernels were not all compiled: the process for that {ending}")
    print(f"The kernels are ready, after {time.monotonic() - started:.0f} s.")
    return 0
