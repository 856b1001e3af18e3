"""The real scheduler and the real runner in one process, with the logits kept."""

import random
from collections import defaultdict, deque

import torch
import transformers

from bulkhead.actors.scheduler.core import Scheduler
from bulkhead.cli.serve import resolve
from bulkhead.gpu.staging import Download
from bulkhead.gpu.startup import Startup
from bulkhead.messages.base import Role, pack
from bulkhead.messages.lifecycle import PeerUp
from bulkhead.messages.requests import Sampled, Sampling, Submit
from bulkhead.messages.steps import Step, StepFinished, Verified, Verify


def configure(folder, flags=""):
    return resolve(["--model-path", str(folder), "--device", "cpu", *flags.split()])


def random_prompts(lengths, shared=0, seed=0):
    rng = random.Random(seed)
    prefix = rng.choices(range(100, 5000), k=shared)
    return [(prefix + rng.choices(range(100, 5000), k=length))[:length] for length in lengths]


def oracle_logits(folder, prompts, outputs, device="cpu", dtype=torch.float32):
    """transformers' logits for each output token, given those before it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    with torch.no_grad():
        return [
            model(torch.tensor([prompt + output[:-1]], device=device), logits_to_keep=len(output))
            .logits[0]
            .float()
            for prompt, output in zip(prompts, outputs, strict=True)
        ]


class Engine:
    def __init__(self, config, kernels=None):
        self.prepared = Startup(config, kernels).load()
        self.prepared.pool.protect(writable=True)
        self.scheduler = Scheduler(config)
        self.logits = defaultdict(dict)
        """By request, then by the position that they predict."""
        self.admissions = self.cached_tokens = self._requests = 0
        self._pending = deque()
        self._outputs = defaultdict(list)
        self._send(PeerUp(Role.EXECUTOR, 1, self.prepared.memory.pool_tokens))

    def generate(self, prompts, max_tokens, **sampling):
        """The outputs, and for each the logits from which it was drawn."""
        ids = range(self._requests, self._requests + len(prompts))
        self._requests = ids.stop
        limits = max_tokens if isinstance(max_tokens, list) else [max_tokens] * len(prompts)
        for request, prompt, limit in zip(ids, prompts, limits, strict=True):
            self._send(Submit(request, 0, pack(prompt), b"", Sampling(limit, **sampling)))
        self._route(self.scheduler.advance(0.0))
        while self._pending:
            self._send(self._pending.popleft()())
            self._route(self.scheduler.advance(0.0))
        logits = [
            torch.stack([self.logits[request][len(prompt) + at] for at in range(limit)])
            for request, prompt, limit in zip(ids, prompts, limits, strict=True)
        ]
        return [self._outputs[request] for request in ids], logits

    def _send(self, message):
        self._route(self.scheduler.receive(message, 0.0))

    def _route(self, outgoing):
        for _, message in outgoing:
            match message:
                case Step():
                    self._launch(message)
                case Verify():
                    download = Download.start(self.prepared.runner.verify(message))
                    self._pending.append(lambda download=download: Verified(download.wait()))
                case Sampled():
                    for output in message.outputs:
                        self._outputs[output.id] += output.tokens
                        self.cached_tokens += output.cached_tokens * (output.position == 0)

    def _launch(self, step):
        runner = self.prepared.runner
        self.admissions += len(step.admissions)
        forward = runner.forward(runner.check(step))
        flight = next(each for each in self.scheduler.planner.flights if each.number == step.number)
        kept = forward.logits.to(torch.float32, copy=True)
        for (request, start, count), logits in zip(flight.parts, kept, strict=True):
            self.logits[request.submit.id][start + count] = logits
        download = Download.start(runner.sample(forward))
        self._pending.append(lambda: StepFinished(step.number, download.wait()))
