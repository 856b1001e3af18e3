"""What a hurried executor left out of its start, and does while it serves."""

import importlib
import logging
import threading
import time

import torch

from bulkhead.gpu.runner.startup import Prepared
from bulkhead.messages.steps import Step

log = logging.getLogger(__name__)

FIRST_STEPS = 3
"""So many steps run before the first capture, so that every stream has resumed by then."""
STEPS_PER_CAPTURE = 64
"""A capture takes as long as a dozen steps, so once decodes have a graph, the rest can wait."""
LOADING_S = 1.0
"""The watchdog's estimate for a capture, and for the libraries that a first launch loads."""


class LateWarmUp:
    """Captures graphs between steps, at times that follow from the steps alone, so ranks agree."""

    def __init__(self, prepared: Prepared) -> None:
        self.done = False
        self._config, self._runner = prepared.config, prepared.runner
        self._steps, self._began = 0, time.monotonic()
        self._runner.backend.set_hurried(True)

    @property
    def estimate_s(self) -> float:
        return LOADING_S if self._config.executor.device == "cuda" else 0.0

    def before(self, step: Step) -> None:
        if self._steps == 1:
            log.info("the first step was launched %.2f s after the start", self._elapsed_s())
        self._steps += 1
        if self._steps <= FIRST_STEPS or step.isolated:  # a capture's fault would be the suspect's
            return
        if self._runner.uncaptured:
            if not self._runner.decodes_have_graphs or self._steps % STEPS_PER_CAPTURE == 0:
                self._runner.capture_between_steps()
            return
        self.done = True
        log.info("warm after %d steps and %.2f s", self._steps, self._elapsed_s())
        if self._config.executor.attention_backend == "flashinfer":
            threading.Thread(target=self._import_flashinfer, daemon=True).start()

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began

    def _import_flashinfer(self) -> None:
        """It comes last because it would starve an eager step or a capture of the GIL."""
        torch.cuda.set_device(self._config.gpu_id)
        importlib.import_module("bulkhead.kernels.flashinfer")
        self._runner.backend.set_hurried(False)
