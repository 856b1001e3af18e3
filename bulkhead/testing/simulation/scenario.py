"""What a seed decides in advance: the configuration, the clients' calls and the faults."""

from collections.abc import Callable
from random import Random
from typing import Self, get_args

import attrs
from msgspec.structs import replace

from bulkhead.gateway.core.request import PromptInput
from bulkhead.messages.base import pack
from bulkhead.messages.config import (
    Config,
    Fallback,
    PrefetchPolicy,
    SpeculationConfig,
    StorageConfig,
    TiersConfig,
    WritePolicy,
)
from bulkhead.messages.lora import Adapter, LoraConfig
from bulkhead.messages.model import LocalAttention, PoolingMode, PoolingSpec, VisionSpec
from bulkhead.messages.parallelism import Parallelism
from bulkhead.messages.requests import LogprobOptions, PoolingInput, SamplingParams
from bulkhead.testing.configs import make_config, toy_model
from bulkhead.testing.simulation import images, model
from bulkhead.testing.simulation.clients import Call, Traffic
from bulkhead.testing.simulation.faults import (
    RESTORE_FEATURES,
    PlannedFault,
    draw_double_death,
    draw_fault,
    draw_silent_damage,
    draw_transfer_fault,
    draw_update_fault,
    insert_distributed_faults,
)

AMPLE_RESTARTS = 1000
AMPLE_DRAIN_S = 1000.0

WINDOW_SHARE = 0.4
"""The share of seeds whose model has sliding-window layers."""

SPREAD_SHARE = 0.4
"""The share of seeds with several ranks or replicas."""

DRAFT_SHARE = 0.35
"""The share of seeds without a pipeline that use speculative decoding."""

STRESS_EVERY = 4
"""One seed in this many is a stress test of the cache tiers: see `draw_stress`."""

FIRST_RECURRENT_SEED = 1_000_000
"""From this seed on, the model has a recurrent layer too."""

FIRST_SCRUBBED_SEED = 5_000_000
"""From this seed on, the scrubber runs and has damage to find. One in three is recurrent."""

FIRST_LORA_SEED = 6_000_000
"""From this seed on, requests also have more LoRA adapters than the device has slots."""

IMAGE_SEEDS = range(7_000_000, 8_000_000)
"""In these, requests also have images, and ask for logprobs and routed experts."""

POOLING_SEEDS = range(8_000_000, 9_000_000)
"""In these, the model embeds its inputs, and so has neither adapters nor drafts."""

FIRST_TRAINED_SEED = 9_000_000
"""From this seed on, a trainer also pauses, updates the weights and borrows the device."""

SHAPES = [(2, 1, 1), (2, 1, 1), (1, 2, 1), (1, 4, 1), (2, 2, 1), (1, 1, 2), (1, 1, 3), (2, 1, 2)]
SHAPES += [(1, 2, 2), (1, 3, 2)]
"""Tensor-parallel size, stages and replicas."""


@attrs.frozen(kw_only=True)
class Scenario:
    config: Config
    pool_tokens: int
    host_pages: int
    calls: list[Call]
    faults: list[PlannedFault]
    broken_fallback: Fallback | None = None
    """While this is on, every step of at least `broken_rows` rows faults.

    For speculation, only drafted rows count.
    """
    broken_rows: int = 1
    slow_share: float
    """The share of messages that take longer than a process takes to start."""
    slow_copy_share: float
    """The share of copies that take longer than the replacement of an actor."""
    exit_s: float
    """The longest that a killed process takes to exit."""
    stored_share: float
    """The share of prompts whose pages are in storage from the start."""
    storage_failure_share: float
    """The probability that storage is slow, that it fails, and that it loses a page."""
    noticing_share: float
    """How often a rank in a broken collective gets an error, rather than waiting."""
    draft_quality: float
    """How often a drafted token is right, if those before it were."""
    round_cost: float
    """The cost of a speculative step in plain steps. With 0, executors report no timings."""
    checkpoint_is_gone: bool = False
    training_steps: int = 0

    @classmethod
    def draw(cls, rng: Random) -> Self:
        # Only long prompts are worth waiting for a twin, but short ones make a seed quick.
        context = 160 if rng.random() < 0.08 else rng.choice([12, 24, 40])
        config = _config(rng, context)
        if tiered := config.scheduler.prefix_cache and rng.random() < 0.5:
            config = replace(config, tiers=_tiers(rng, storage_share=0.6))
        size, fallbacks = config.limits.page_size, config.fallbacks()
        pages = config.limits.pages_for(int(context * rng.choice([0.7, 1, 1.5, 4])))
        traffic = Traffic(
            calls=rng.randint(3, 9) if tiered else rng.randint(1, 7),
            spread_s=rng.choice([0.001, 0.03, 0.2]),
            capacity=min(context, pages * size),
            longest_output=14,
            topics=2,
            tenants=rng.choice([1, 1, 2, 3]),
            branching_share=0.2 if tiered else 0.5,
            poison_share=rng.choice([0, 0, 0.15, 0.3]),
        )
        faults = [draw_fault(rng, tiered=tiered) for _ in range(rng.choice([0, 1, 2, 3, 5, 8]))]
        insert_distributed_faults(rng, faults, config.parallelism, tiered=tiered)
        faults += draw_double_death(rng) if rng.random() < 0.04 else []
        return cls(
            config=config,
            pool_tokens=pages * size,
            host_pages=max(1, int(pages * rng.choice([0.1, 0.5, 1, 2, 4]))),
            calls=traffic.draw(rng),
            faults=faults + [RESTORE_FEATURES] * (rng.random() < 0.5),
            broken_fallback=rng.choice(fallbacks) if fallbacks and rng.random() < 0.1 else None,
            broken_rows=rng.randint(1, 2),
            slow_share=rng.choice([0, 0.01, 0.1]),
            slow_copy_share=rng.choice([0, 0.25]),
            exit_s=0.01,
            stored_share=rng.choice([0, 0.3, 0.8]),
            storage_failure_share=rng.choice([0, 0, 0.05, 0.3]),
            noticing_share=rng.choice([0, 0.7, 1]),
            draft_quality=rng.choice([0, 0.5, 0.9, 1]),
            round_cost=rng.choice([0, 0, 1.3, 4]),
        )

    @classmethod
    def draw_stress(cls, rng: Random) -> Self:
        """Many short requests, slow copies, few slots, and one death after another among them.

        Without all of these at once, a slot is seldom wanted again while its copy still runs.
        """
        context = rng.choice([8, 12, 20])
        config = _config(rng, context)
        config = replace(
            config,
            limits=replace(config.limits, page_size=rng.randint(1, 4), prefill_tokens=16),
            gateway=replace(config.gateway, max_queued_requests=64),
            scheduler=replace(config.scheduler, prefix_cache=True),
            tiers=_tiers(rng, storage_share=0.85),
        )
        pages = config.limits.pages_for(context)
        traffic = Traffic(
            calls=rng.randint(8, 14),
            spread_s=rng.choice([0.2, 0.6]),
            capacity=context,
            longest_output=3,
            topics=rng.choice([2, 4]),
            tenants=rng.choice([1, 1, 2]),
            branching_share=0.2,
            poison_share=0,
        )
        faults = [
            draw_transfer_fault(rng) if rng.random() < 0.8 else draw_fault(rng, tiered=True)
            for _ in range(rng.randint(3, 7))
        ]
        insert_distributed_faults(rng, faults, config.parallelism, tiered=True)
        return cls(
            config=config,
            pool_tokens=config.limits.page_size * int(pages * rng.choice([1, 1, 1.5])),
            host_pages=int(pages * rng.choice([0.5, 1, 2, 5])),
            calls=traffic.draw(rng),
            faults=faults,
            slow_share=rng.choice([0, 0.01, 0.1]),
            slow_copy_share=0.8,
            exit_s=rng.choice([0.01, 0.2, 0.2]),
            stored_share=rng.choice([0.3, 0.8]),
            storage_failure_share=rng.choice([0, 0, 0.05]),
            noticing_share=0.7,
            draft_quality=0.5,
            round_cost=0,
        )

    def with_scrubber(self, rng: Random) -> Self:
        scheduler = replace(self.config.scheduler, scrub_share=rng.choice([0.02, 0.1, 1]))
        faults = [fault for _ in range(rng.randint(0, 4)) for fault in draw_silent_damage(rng)]
        return attrs.evolve(
            self,
            config=replace(self.config, scheduler=scheduler),
            faults=faults + self.faults * (rng.random() < 0.4),
            checkpoint_is_gone=rng.random() < 0.1,
        )

    def with_adapters(self, rng: Random) -> Self:
        """They change no KV. The ranks' real check shows whether each row finds its own."""
        adapters = [None, *(Adapter(bytes([number]), "") for number in range(4))]

        def adapted(prompt: PromptInput, _: list[int]) -> PromptInput:
            return attrs.evolve(prompt, adapter=rng.choice(adapters))

        config = replace(self.config, lora=LoraConfig(slots=rng.randint(1, 2), max_rank=1))
        return attrs.evolve(self._with_prompts(adapted), config=config)

    def with_images(self, rng: Random) -> Self:
        config, bidirectional = self.config, rng.random() < 0.5
        most = images.MOST_TOKENS
        if bidirectional:  # the server refuses to start unless an image fits in a step
            most = min(most, config.limits.prefill_tokens)
        vision = VisionSpec(
            family="",
            prefixes=(),
            token_id=model.PLACEHOLDER,
            max_tokens=most,
            patches_per_token=1,
            width=1,
            depth=1,
            bidirectional="all" if bidirectional else None,
        )

        def illustrated(call: Call) -> Call:
            drawn = [images.insert_images(rng, tokens, most) for tokens in call.tokens]
            prompts = [
                attrs.evolve(prompt, source=pack(tokens), image_urls=urls) if urls else prompt
                for prompt, (tokens, urls) in zip(call.prompts, drawn, strict=True)
            ]
            return attrs.evolve(call, prompts=prompts, tokens=[tokens for tokens, _ in drawn])

        config = replace(config, model=replace(config.model, vision=vision))
        return attrs.evolve(self, config=config, calls=[*map(illustrated, self.calls)])

    def with_pooling(self, rng: Random) -> Self:
        mode: PoolingMode = rng.choice(["lasttoken", "mean"])
        config, pooling = self.config, PoolingSpec(task="embed", modes=(mode,), width=1)
        config = replace(
            config,
            model=replace(config.model, pooling=pooling),
            limits=replace(config.limits, num_draft_tokens=1),
            speculation=None,
        )
        if pooling.needs_whole_inputs:
            longest = max(config.limits.prefill_tokens, config.limits.context_length)
            config = replace(
                config,
                limits=replace(config.limits, prefill_tokens=longest),
                scheduler=replace(config.scheduler, prefix_cache=False),
                tiers=None,
            )

        def embedding(prompt: PromptInput, _: list[int]) -> PromptInput:
            sampling = SamplingParams(0, seed=prompt.sampling.seed)
            return attrs.evolve(prompt, sampling=sampling, choices=1, pooling=PoolingInput())

        return attrs.evolve(self._with_prompts(embedding), config=config)

    def with_scoring(self, rng: Random) -> Self:
        """Requests ask for logprobs and routed experts, and some for no token."""

        def scored(prompt: PromptInput, tokens: list[int]) -> PromptInput:
            first, sampling = rng.randint(1, len(tokens)), prompt.sampling
            options = [None, LogprobOptions(), *[LogprobOptions(prompt_from=first)] * 2]
            sampling = replace(
                sampling,
                logprobs=rng.choice(options),
                routed_experts_from=rng.choice([None, 0, first]),
                max_tokens=sampling.max_tokens * (rng.random() < 0.8),
            )
            return attrs.evolve(prompt, sampling=sampling)

        return self._with_prompts(scored)

    def with_trainer(self, rng: Random) -> Self:
        faults = [draw_update_fault(rng) for _ in range(rng.randint(0, 3))] + self.faults
        rng.shuffle(faults)
        return attrs.evolve(self, faults=faults, training_steps=rng.randint(1, 4))

    def with_recurrence(self, rng: Random) -> Self:
        config, stages = self.config, self.config.parallelism.stage_layers
        layers = (*config.model.layers, toy_model(recurrent_layers=(0,)).layers[0])
        stages = (*stages[:-1], stages[-1] + 1) if stages else ()
        config = replace(
            config,
            model=replace(config.model, layers=layers),
            parallelism=replace(config.parallelism, stage_layers=stages),
            executor=replace(config.executor, max_snapshots=rng.choice([3, 4, 6, 10, None])),
        )
        return attrs.evolve(self, config=config)

    def _with_prompts(self, change: Callable[[PromptInput, list[int]], PromptInput]) -> Self:
        calls = [
            attrs.evolve(call, prompts=[*map(change, call.prompts, call.tokens)])
            for call in self.calls
        ]
        return attrs.evolve(self, calls=calls)


def _config(rng: Random, context: int) -> Config:
    window = rng.choice([1, 2, 3, 4, 5, 8, 13] if context < 100 else [7, 16, 50])
    local = LocalAttention(kind="window", tokens=window)
    layout = _layout(rng) if rng.random() < SPREAD_SHARE else Parallelism()
    drafts = layout.stages == 1 and rng.random() < DRAFT_SHARE
    few_restarts = rng.random() < (0.05 if layout.replicas == 1 else 0.2)
    config = make_config(
        parallelism=layout,
        model={
            "num_hidden_layers": max(2, layout.stages),
            "local": local if rng.random() < WINDOW_SHARE else None,
        },
        limits={
            "context_length": context,
            "page_size": rng.choice([1, 2, 3, 4, 8] if context < 100 else [4, 7, 16]),
            "max_running_requests": rng.choice([1, 2, 3, 4, 8]),
            "prefill_tokens": rng.choice([2, 5, 8, 16, 64] if context < 100 else [24, 64, 256]),
            "steps_in_flight": rng.randint(1, layout.stages + 2),
            "num_draft_tokens": rng.choice([2, 3, 4, 8]) if drafts else 1,
        },
        gateway={"max_queued_requests": rng.choice([6, 64, 64, 64])},
        scheduler={"policy": rng.choice(["fcfs", "lpm"]), "prefix_cache": rng.random() < 0.8},
        executor={
            "cuda_graph_max_bs": rng.choice([0, 8]),
            "attention_backend": rng.choice(["triton", "flashinfer"]),
            "window_ratio": rng.choice([0.2, 0.2, 1]),
        },
        supervisor={
            "standbys": rng.randint(0, 2),
            "max_restarts": rng.randint(0, 3) if few_restarts else AMPLE_RESTARTS,
            "drain_timeout_s": rng.choice([0.01, AMPLE_DRAIN_S, AMPLE_DRAIN_S]),
            "crash_dump_folder": rng.choice([None, "dumps"]),
            "node_timeout_s": rng.choice([0.1, 100.0]),
        },
    )
    return replace(config, speculation=SpeculationConfig() if drafts else None)


def _layout(rng: Random) -> Parallelism:
    tp_size, stages, replicas = rng.choice(SHAPES)
    ranks = tp_size * stages * replicas
    return Parallelism(
        tp_size=tp_size,
        stage_layers=(1,) * stages if stages > 1 else (),
        replicas=replicas,
        nodes=rng.choice([nodes for nodes in range(1, 5) if ranks % nodes == 0]),
    )


def _tiers(rng: Random, storage_share: float) -> TiersConfig:
    policy = rng.choice(get_args(PrefetchPolicy))
    storage = StorageConfig(backend="", url="", capacity_bytes=0, prefetch_policy=policy)
    return TiersConfig(
        write_policy=rng.choice(get_args(WritePolicy)),
        storage=storage if rng.random() < storage_share else None,
    )
