"""The program that compiles kernels ahead, by a dry run of some ranks' starts on one device."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
import torch

from bulkhead.gpu.distributed.group import NoPeers
from bulkhead.gpu.runner.startup import Startup, kernels_for
from bulkhead.messages.config import DeviceConfig, StartError


def precompile(ranks: list[DeviceConfig]) -> None:
    if (executor := ranks[0].executor).device == "cpu":
        kernels_for(executor)
        return
    from bulkhead.kernels.triton_ops.precompile import compiling_ahead

    enter = partial(torch.cuda.set_device, ranks[0].gpu_id)
    with compiling_ahead(enter) as kernels:
        for rank in ranks:
            Startup(rank, join=partial(NoPeers, rank.shard.parts)).dry_run()
    # Triton 3.6 also compiles a launcher in C for each kernel, on its first use.
    with ThreadPoolExecutor(initializer=enter) as threads:
        list(threads.map(lambda kernel: kernel.result().run, kernels))


if __name__ == "__main__":
    try:
        with torch.inference_mode():
            precompile(msgspec.json.decode(sys.stdin.buffer.read(), type=list[DeviceConfig]))
    except StartError as error:
        sys.exit(str(error))
