"""Builds a warm model runner on held memory.

The first executor allocates the memory, and its successors map it. The rest is the same for both:
each warms up on scratch memory, and maps the real pool read-only until it is promoted. All ranks of
an executor do this in lockstep.

A successor that requests are waiting for is hurried. It leaves out the rest of its warm-up, so its
kernels load in its first steps, and it captures its graphs between later ones.
"""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import suppress

import attrs
import torch
from msgspec.structs import replace

from bulkhead.gpu.distributed.context import split_width
from bulkhead.gpu.distributed.group import Group
from bulkhead.gpu.layers.forward_batch import Model
from bulkhead.gpu.loader import weights
from bulkhead.gpu.loader.build import build_model
from bulkhead.gpu.loader.checkpoint import Checkpoint
from bulkhead.gpu.lora.slots import AdapterSlots
from bulkhead.gpu.memory import host_tier
from bulkhead.gpu.memory.held_weights import (
    BLOCK_BYTES,
    HeldWeights,
    WeightsDamaged,
    checksum_blocks,
)
from bulkhead.gpu.memory.kv_pool import PoolShape
from bulkhead.gpu.memory.regions import Region, create_region, map_region
from bulkhead.gpu.memory.transfers import Transfers
from bulkhead.gpu.runner import sizing
from bulkhead.gpu.runner.runner import Hurried, ModelRunner, never
from bulkhead.gpu.runner.warmup import StepCost, scratch_pages, warm_up
from bulkhead.kernels.bundle import Kernels
from bulkhead.kernels.cpu.bundle import InvariantNativeKernels, NativeKernels
from bulkhead.messages.base import cdiv
from bulkhead.messages.cache_spec import pool_pages
from bulkhead.messages.config import DeviceConfig, ExecutorConfig, StartError
from bulkhead.messages.lifecycle import HeldMemory, LoadWeights, StepTimes

log = logging.getLogger(__name__)


@attrs.frozen
class Prepared:
    runner: ModelRunner
    cost: StepCost
    weights: HeldWeights
    pool: Region
    memory: HeldMemory
    transfers: Transfers | None
    config: DeviceConfig
    cold: bool
    """The warm-up was cut short."""

    @property
    def descriptors(self) -> list[int]:
        held = self.weights.region, self.pool, self.transfers
        return [region.descriptor for region in held if region]

    def holds(self, fingerprint: bytes) -> bool:
        """Whether the held weights are those with this fingerprint, and intact."""
        with suppress(WeightsDamaged):
            self.weights.check(0, len(self.weights.data))()
            return self.weights.fingerprint() == fingerprint
        return False

    def load_weights(self, order: LoadWeights) -> bytes:
        """Overwrites the weights in place, where graphs find them. Returns their fingerprint."""
        config, model, held = self.config, self.runner.model, self.weights
        if self.holds(order.fingerprint):  # the damage may be another rank's
            return order.fingerprint
        folder = order.folder or config.model.folder
        spec = replace(config.model, folder=folder, tie_word_embeddings=self.memory.tied_head)
        dummy = config.executor.dummy_weights and order.folder is None
        try:
            fill(config, model, held, None if dummy else Checkpoint(spec, model, config.shard))
        except (StartError, OSError) as error:
            raise WeightsDamaged(f"the weights cannot be loaded again: {error}") from error
        if order.fingerprint not in (b"", fingerprint := held.fingerprint()):
            raise WeightsDamaged(f"the weights in {folder} are no longer those that were loaded")
        return fingerprint


class Startup:
    def __init__(
        self,
        config: DeviceConfig,
        kernels: Kernels | None = None,
        join: Callable[[], Group] = Group,
    ) -> None:
        self._config = config
        self._phases_s: dict[str, float] = {}
        self._phase_began = time.monotonic()
        self._device = torch.device(config.executor.device)
        self._dtype: torch.dtype = getattr(torch, config.executor.dtype)
        self._shape = PoolShape.of(config)
        self._kernels = kernels or kernels_for(config.executor)
        if self._device.type == "cuda":
            torch.cuda.set_device(config.gpu_id)
            self._free_at_start, _ = torch.cuda.mem_get_info()
        self._group = join()  # after the measurement, so NCCL's buffers count as the executor's
        self._end_phase("setup")

    def load(self, standbys: int = 0) -> Prepared:
        """Allocates held memory: loads the weights, and sizes the pool with room for standbys."""
        config, checkpoint = self._config, None
        if config.tiers and config.tiers.host_bytes is not None:  # refuse a bad size before loading
            sizing.host_tier_pages(config, 0, sizing.host_room(config))
        model = self._build_model(tied_head := config.model.tie_word_embeddings)
        if not config.executor.dummy_weights:
            checkpoint = Checkpoint(config.model, model, config.shard)
            if tied_head and not self._ties_head(checkpoint):
                model = self._build_model(tied_head := False)
        weight_bytes = HeldWeights.bytes_for(weights.weight_bytes(model, self._dtype))
        slot_bytes = self._slot_bytes(model)
        try:
            held_weights = self._hold(model, weight_bytes, checkpoint)
            if (
                checkpoint
                and config.model.implementation == "transformers"
                and not config.model.pooling
            ):
                from bulkhead.gpu.models.transformers_backend import check

                check.against_transformers(config, model, self._kernels, self._device)
                self._empty_cache()
            tokens = self._size_pool(model, weight_bytes, slot_bytes, standbys)
            tokens = self._group.all_reduce_min(tokens)
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise StartError(
                f"the weights ({sizing.gib(weight_bytes)}) and a step of "
                f"{config.limits.step_tokens} tokens do not fit in the "
                f"{sizing.gib(self._free_at_start)} that the GPU has free"
            ) from error
        kv_bytes = self._shape.bytes_for(tokens)
        memory = HeldMemory(weight_bytes, kv_bytes + slot_bytes, tokens, tied_head)
        memory = replace(memory, fingerprint=held_weights.fingerprint())
        log.info(
            "weights take %s; the KV pool holds %d tokens in %s",
            *(sizing.gib(weight_bytes), tokens, sizing.gib(kv_bytes)),
        )
        if config.lora:
            log.info("%d slots for adapters take %s", config.lora.slots, sizing.gib(slot_bytes))
        if config.model.recurrence:
            log.info(
                "it also holds %d snapshots of recurrent state", pool_pages(config, tokens)[-2]
            )
        if shortage := sizing.row_shortage(config, tokens):
            log.info("%s", shortage)
        pool = create_region(self._config.executor, "kv", memory.pool_bytes)
        if config.tiers is None:
            return self._finish(model, held_weights, pool, memory, None)
        host_pages, host = self._make_host_tier(memory)
        digest = weights.digest(model) if config.tiers.storage else b""
        memory = replace(memory, host_pages=host_pages, weights_digest=digest)
        return self._finish(model, held_weights, pool, memory, host)

    def attach(
        self,
        memory: HeldMemory,
        weights_descriptor: int,
        pool_descriptor: int,
        host: int | None = None,
        *,
        hurried: Hurried = never,
    ) -> Prepared:
        """Maps the memory that an earlier executor made. `hurried` is for this rank alone."""

        def any_hurried() -> bool:
            return bool(memory.step_times) and not self._group.all_reduce_min(int(not hurried()))

        model = self._build_model(memory.tied_head)
        held_weights = HeldWeights(
            map_region(self._config.executor, weights_descriptor, memory.weight_bytes),
            self._kernels,
        )
        weights.bind(model, held_weights.data, self._dtype)
        pool = map_region(self._config.executor, pool_descriptor, memory.pool_bytes)
        return self._finish(model, held_weights, pool, memory, host, any_hurried)

    def dry_run(self) -> None:
        """Launches every kernel that a start would, without memory for weights or KV."""
        model = self._build_model(self._config.model.tie_word_embeddings)
        weights.bind_to_zeros(model, self._device, self._dtype)
        runner, _ = self._warm_runner(model)
        runner.run_graph_shapes()

    def _ties_head(self, checkpoint: Checkpoint) -> bool:
        """Whether the head equals the embedding. Each rank of the last stage compares its rows."""
        shard, spec = self._config.shard, self._config.model
        rows = split_width(spec.vocab_size, shard.parts)[shard.part]
        return bool(
            self._group.all_reduce_min(int(not shard.last or checkpoint.ties_head(rows.span)))
        )

    def _build_model(self, tied_head: bool) -> Model:
        spec = replace(self._config.model, tie_word_embeddings=tied_head)
        config = replace(self._config, model=spec)
        return build_model(config, self._kernels, self._device, self._group)

    def _hold(self, model: Model, size: int, checkpoint: Checkpoint | None) -> HeldWeights:
        if self._device.type == "cpu" and size > (total := self._host_share()):
            raise StartError(
                f"the weights take {sizing.gib(size)}, and this machine has {sizing.gib(total)} "
                "for them"
            )
        held = HeldWeights(create_region(self._config.executor, "weights", size), self._kernels)
        weights.bind(model, held.data, self._dtype)
        fill(self._config, model, held, checkpoint)
        return held

    def _host_share(self) -> int:
        return sizing.host_memory_bytes() // self._config.parallelism.node_ranks

    def _slot_bytes(self, model: Model) -> int:
        """What the adapters' slots add to the pool's region, with room to align them."""
        if self._config.lora is None:
            return 0
        return BLOCK_BYTES + AdapterSlots(self._config, model, self._kernels).held_bytes

    def _size_pool(self, model: Model, weight_bytes: int, slot_bytes: int, standbys: int) -> int:
        if self._device.type == "cpu":
            total = self._host_share()
            return sizing.cpu_pool_tokens(
                self._config, self._shape, weight_bytes + slot_bytes, total
            )
        log.info("measuring the largest batch")
        # Graphs capture the pool's addresses, so their memory is measured with throwaway ones.
        trial, _ = self._warm_runner(model)
        trial.capture_graphs(trial.pools)
        cached_features = trial.features and trial.features.reach_peak()
        self._group.barrier()
        (free, total), reserved = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
        del trial, cached_features
        self._empty_cache()
        peak = self._free_at_start - free - weight_bytes + sizing.CONTEXT_BYTES
        free, weight_bytes = free - slot_bytes, weight_bytes + slot_bytes  # as if they were weights
        measured = sizing.GpuMemory(total, free, weight_bytes, peak)
        if (ranks := sizing.ranks_per_gpu(self._config)) > 1:
            measured = sizing.GpuMemory.for_shared_gpu(ranks, total, free, weight_bytes, reserved)
        return sizing.gpu_pool_tokens(self._config, self._shape, measured, standbys)

    def _make_host_tier(self, memory: HeldMemory) -> tuple[int, int]:
        """Returns the host tier's number of pages and its descriptor."""
        config, room = self._config, sizing.host_room(self._config)
        if self._device.type == "cpu":  # the pool takes its memory only as it is used
            room -= memory.pool_bytes
        pages = self._group.all_reduce_min(sizing.host_tier_pages(config, memory.pool_tokens, room))
        log.info("the host tier holds %d tokens", pages * config.limits.page_size)
        return pages, host_tier.create(config, pages)

    def _warm_runner(
        self, model: Model, hurried: Hurried = never
    ) -> tuple[ModelRunner, StepTimes | None]:
        scratch = self._shape.scratch(scratch_pages(self._config), self._device)
        runner = ModelRunner(self._config, model, self._kernels, scratch)
        block = torch.zeros(BLOCK_BYTES, dtype=torch.uint8, device=self._device)
        checksum_blocks(self._kernels, block, 0, 1)  # so that no scrub waits for a compilation
        self._group.barrier()  # otherwise the wait for a slower rank's load would be timed
        self._end_phase("model and memory")
        times = warm_up(runner, self._config, hurried)
        self._end_phase("warm-up")
        return runner, times

    def _finish(
        self,
        model: Model,
        held: HeldWeights,
        pool: Region,
        memory: HeldMemory,
        host: int | None,
        hurried: Hurried = never,
    ) -> Prepared:
        config, (runner, measured) = self._config, self._warm_runner(model, hurried)
        kv_bytes = self._shape.bytes_for(memory.pool_tokens)
        if runner.lora:
            runner.lora.bind(pool.data[cdiv(kv_bytes, BLOCK_BYTES) * BLOCK_BYTES :])
        runner.capture_graphs(self._shape.over(pool.data[:kv_bytes], memory.pool_tokens), hurried)
        self._empty_cache()
        self._end_phase("graphs")
        if self._device.type == "cuda" and not memory.free_gpu_bytes:
            memory = replace(memory, free_gpu_bytes=torch.cuda.mem_get_info()[0])
        transfers = None
        if host is not None:
            transfers = Transfers(config, runner, host, memory.host_pages)
            self._end_phase("host tier")
        cold, times = not measured or bool(runner.uncaptured), measured or memory.step_times
        assert times is not None, "only an executor that was given them is hurried"
        log.info(
            "started in %.2f s%s: %s",
            sum(self._phases_s.values()),
            f", hurried, with {len(runner.uncaptured)} graphs to capture" * cold,
            ", ".join(f"{name} {seconds:.2f}" for name, seconds in self._phases_s.items()),
        )
        rates = times.one_token_s, times.prefill_token_s
        cost = StepCost(config.model, *rates, config.draft, config.executor.device)
        memory = replace(memory, step_times=times)
        return Prepared(runner, cost, held, pool, memory, transfers, config, cold)

    def _end_phase(self, name: str) -> None:
        began, self._phase_began = self._phase_began, time.monotonic()
        self._phases_s[name] = self._phases_s.get(name, 0.0) + self._phase_began - began

    def _empty_cache(self) -> None:
        if self._device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()


def fill(
    config: DeviceConfig, model: Model, held: HeldWeights, checkpoint: Checkpoint | None
) -> None:
    draft = Checkpoint(config.draft.model, model.draft) if config.draft and checkpoint else None
    with held.writing():
        held.data.zero_()  # the checksums cover the padding too
        if checkpoint is None:
            weights.randomize(model, config.model)
        else:
            _, index = config.parallelism.place(config.replica, config.rank)
            weights.load(model, checkpoint, draft, quiet=index > 0)  # a node has one terminal


def kernels_for(executor: ExecutorConfig) -> Kernels:
    if executor.attention_backend == "native":
        native = InvariantNativeKernels if executor.deterministic else NativeKernels
        return native(getattr(torch, executor.dtype))
    if executor.device == "cpu":
        return Kernels()
    from bulkhead.kernels.triton_ops.bundle import InvariantTritonKernels, TritonKernels
    from bulkhead.kernels.triton_ops.precompile import hash_kernels

    hash_kernels()
    return InvariantTritonKernels() if executor.deterministic else TritonKernels()
