"""Runs a crash dump's steps again, one launch at a time, to find where they fault.

This is the program behind `bulkhead replay`. It prints what it is about to run, a JSON line each
time, because the fault may end the process before it can say more.
With several ranks, only one runs. Its launches match the crash, but its activations do not.
"""

import itertools
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import attrs
import msgspec
from msgspec.structs import replace
from torch import Tensor, nn

from bulkhead.gpu.attention import Attend, AttentionBackend
from bulkhead.gpu.distributed.group import NoPeers
from bulkhead.gpu.faults.errors import diagnose
from bulkhead.gpu.faults.injection import Injector
from bulkhead.gpu.lora import peft
from bulkhead.gpu.runner.checks import HostBatch
from bulkhead.gpu.runner.startup import Prepared, Startup, kernels_for
from bulkhead.gpu.runner.unscheduled import UnscheduledTables
from bulkhead.gpu.speculation.chain import ChainDrafter
from bulkhead.gpu.speculation.dflash import DFlashDrafter
from bulkhead.kernels.bundle import Kernels
from bulkhead.kernels.types import Sequences
from bulkhead.messages.base import pack, unpack
from bulkhead.messages.config import DeviceConfig, StartError
from bulkhead.messages.faults import CrashDump, FaultKind, LostRequest, LostStep, ReplayPoint
from bulkhead.messages.images import run_around
from bulkhead.messages.lora import BadAdapter
from bulkhead.messages.steps import NO_SLOT, NOT_FINITE, RESERVED_PAGE, Admission, Step

P = ParamSpec("P")
T = TypeVar("T")

KERNEL_NAMES = [name for name in vars(Kernels) if not name.startswith("_")]


class NotFinite(Exception):
    pass


@attrs.define
class Tracer:
    """Tracks which step, module and kernel are running, and announces each change."""

    _announce: Callable[[ReplayPoint], None]
    step: int | None = None
    _modules: list[str] = attrs.field(factory=list)
    point: ReplayPoint = attrs.field(factory=ReplayPoint)

    def enter(self, kernel: str) -> None:
        if self.step is not None:
            self.point = ReplayPoint(self.step, self._modules[-1] if self._modules else "", kernel)
            self._announce(self.point)

    def traced(self, name: str, kernel: Callable[P, T]) -> Callable[P, T]:
        @wraps(kernel)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            self.enter(name)
            return kernel(*args, **kwargs)

        return call

    def watch(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._open, name))
            module.register_forward_hook(self._close)

    def _open(self, name: str, module: nn.Module, _: object) -> None:
        self._modules.append(name)
        self.enter(type(module).__name__)

    def _close(self, module: nn.Module, _: object, output: object) -> None:
        outputs = output if isinstance(output, tuple) else [output]
        if not all(each.isfinite().all() for each in outputs if isinstance(each, Tensor)):
            raise NotFinite("its output is not finite")
        self._modules.pop()


@attrs.frozen
class TracedBackend:
    _backend: AttentionBackend
    _name: str
    _tracer: Tracer

    def plan(self, batch: HostBatch, sequences: Sequences) -> Attend:
        self._tracer.enter(self._name)
        attend = self._backend.plan(batch, sequences)
        return self._tracer.traced(self._name, attend)

    def set_hurried(self, hurried: bool) -> None:
        self._backend.set_hurried(hurried)


def replay(dump: CrashDump, announce: Callable[[ReplayPoint], None]) -> None:
    """Runs the steps. The last point has a `kind` if a fault was caught, and is otherwise empty."""
    with tempfile.TemporaryDirectory() as folder:
        _replay(_with_adapters_in(folder, dump), Path(folder), announce)


def _replay(dump: CrashDump, folder: Path, announce: Callable[[ReplayPoint], None]) -> None:
    tracer = Tracer(announce)
    kernels = kernels_for(dump.config.executor)
    for name in KERNEL_NAMES:
        setattr(kernels, name, tracer.traced(name, getattr(kernels, name)))
    prepared = Startup(dump.config, kernels, partial(NoPeers, dump.config.shard.parts)).load()
    prepared.pool.protect(writable=True)
    tracer.watch(prepared.runner.model)
    attention = f"{dump.config.executor.attention_backend} attention"
    prepared.runner.backend = TracedBackend(prepared.runner.backend, attention, tracer)
    if isinstance(drafter := prepared.runner.drafter, ChainDrafter | DFlashDrafter):
        drafter.backend = TracedBackend(drafter.backend, "the draft model's attention", tracer)

    try:
        for lost in _with_pixels_in(folder, dump):
            tracer.step = lost.number
            _run_again(lost, dump, prepared, tracer)
    except Exception as error:
        kind, cause = diagnose(error, dump.config.gpu_id)
        if isinstance(error, NotFinite):
            kind = FaultKind.NAN
        else:
            traceback.print_tb(error.__traceback__)
        first_line = f"{type(cause).__name__}: {cause}".splitlines()[0]
        announce(replace(tracer.point, kind=kind, error=first_line))
    else:
        announce(ReplayPoint())


def _with_adapters_in(folder: str, dump: CrashDump) -> CrashDump:
    """Reads the steps' adapters again. Like the checkpoint, they are not in the dump."""
    if (lora := dump.config.lora) is None:
        return dump
    lora = replace(lora, folder=folder)
    for adapter in {r.adapter for step in dump.steps for r in step.requests if r.adapter}:
        try:
            peft.reinstall(adapter, lora, dump.config.executor.dtype)
        except BadAdapter as error:
            raise StartError(f"the steps need a LoRA adapter, and {error}") from None
    return replace(dump, config=replace(dump.config, lora=lora))


def _with_pixels_in(folder: Path, dump: CrashDump) -> list[LostStep]:
    """Writes out the dump's images. The placeholders of any others are run as plain tokens."""
    paths = {old: folder / str(number) for number, old in enumerate(dump.pixels)}
    for old, path in paths.items():
        path.write_bytes(dump.pixels[old])

    def moved(request: LostRequest) -> LostRequest:
        kept = (image for image in request.images if image.path in paths)
        return replace(request, images=tuple(replace(i, path=str(paths[i.path])) for i in kept))

    return [replace(step, requests=[*map(moved, step.requests)]) for step in dump.steps]


def _run_again(lost: LostStep, dump: CrashDump, prepared: Prepared, tracer: Tracer) -> None:
    """Recomputes the KV that the step found in place, and then runs it in its own shape."""
    runner = prepared.runner
    injector = Injector(prepared, set(dump.poison_tokens))
    tables, unscheduled = _page_tables(lost.requests, dump.config), UnscheduledTables(dump.config)

    digests = list(dict.fromkeys(r.adapter.digest for r in lost.requests if r.adapter))

    def run(parts: list[tuple[int, int, int]], drafted: int = 0) -> None:
        admissions = []
        for row, start, count in parts:
            request = lost.requests[row]
            # Token 0 stands for an input that had not reached the host.
            tokens = request.tokens + [0] * (request.computed + request.count - len(request.tokens))
            if drafts := row < drafted:  # the drafter proposes the rest again
                del tokens[start + 1 :]
            held = unscheduled.for_step(row, tables[row], start, start + count, drafted=drafts)
            length, sampling = request.prompt_length, request.sampling
            new = Admission(row, pack(tokens), length, start, held, sampling, images=request.images)
            slot = digests.index(request.adapter.digest) if request.adapter else NO_SLOT
            admissions.append(replace(new, adapter=request.adapter, slot=slot))
        rows, _, counts = map(pack, zip(*parts, strict=True))
        step = Step(lost.number, admissions, [], rows, counts, drafted=drafted)
        tracer.enter("the host's check")
        batch = runner.check(step)
        tracer.enter("fault injection")
        injector.before_forward(step)
        if NOT_FINITE in unpack(runner.sample(runner.forward(batch)).tokens.wait()):
            raise NotFinite("the logits are not finite")

    for row, request in enumerate(lost.requests):
        for start, end in _earlier_chunks(request, dump.config):
            run([(row, start, end - start)])
        unscheduled.for_step(row, tables[row], request.computed, request.computed)
    parts = [(row, request.computed, request.count) for row, request in enumerate(lost.requests)]
    run(parts, lost.drafted if runner.drafter else 0)


def _earlier_chunks(request: LostRequest, config: DeviceConfig) -> Iterator[tuple[int, int]]:
    """Cuts the tokens before the step's. Tokens of an image that see each other stay together."""
    start, vision = 0, config.model.vision
    while start < request.computed:
        end = min(most := start + config.limits.prefill_tokens, request.computed)
        if vision and vision.bidirectional and (run := run_around(request.images, end)):
            end = run[1] if run[1] <= most else run[0]
        yield start, end
        start = end


def _page_tables(requests: list[LostRequest], config: DeviceConfig) -> list[list[int]]:
    """Gives equal prefixes the same pages, as the server did, so that they fit its pool."""
    size, fresh = config.limits.page_size, itertools.count(RESERVED_PAGE + 1)
    shared: dict[tuple[object, ...], int] = {}
    tables = []
    for request in requests:
        table, adapter = [RESERVED_PAGE], request.adapter and request.adapter.digest
        for index in range(config.limits.pages_for(request.computed + request.count)):
            edge = adapter, table[-1], *request.tokens[index * size : (index + 1) * size]
            if (index + 1) * size > min(request.computed, len(request.tokens)):
                table.append(next(fresh))
            else:
                table.append(shared.get(edge) or shared.setdefault(edge, next(fresh)))
        tables.append(table[1:])
    return tables


if __name__ == "__main__":
    try:
        replay(
            msgspec.json.decode(sys.stdin.buffer.read(), type=CrashDump),
            lambda point: print(msgspec.json.encode(point).decode(), flush=True),
        )
    except StartError as refusal:
        sys.exit(str(refusal))
