"""What the executors' fork server does once, so that no executor has to.

Nothing here may initialise CUDA or start a thread. FlashInfer is missing for that reason: its
import asks the driver for the GPU's compute capability.
"""

import importlib

from bulkhead.gpu.models.registry import model_class, tower_class
from bulkhead.messages.config import Config


def import_model(config: Config) -> None:
    if config.model.is_encoder:
        from bulkhead.gpu.models.encoder.model import definition_of

        definition_of(config.model)
    elif config.model.implementation == "transformers":
        importlib.import_module("bulkhead.gpu.models.transformers_backend.model")
    else:
        model_class(config.model.architecture)
    if config.model.vision:
        tower_class(config.model.vision)


def import_cuda_bindings(config: Config) -> None:
    if config.executor.device == "cuda":
        importlib.import_module("bulkhead.gpu.memory.cuda_region")


def import_gpu_kernels(config: Config) -> None:
    if config.executor.device == "cuda":
        from bulkhead.kernels.triton_ops.precompile import hash_kernels

        importlib.import_module("bulkhead.gpu.attention.flashinfer_backend")
        hash_kernels()
