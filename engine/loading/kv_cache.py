"""Gives the decoder its KV cache, and its first steps."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.config import Component, EngineConfig
from engine.core.batch import Row
from engine.core.runner import Runner
from engine.errors import StartupError
from engine.kv_cache.config import CacheConfig, CacheLimits
from engine.loading.resources import Loan
from engine.models.chat_family import ChatFamily
from engine.runner.decoder import Decoder
from engine.runner.dummy_run import DummyRun
from engine.runtime.devices.base import Device
from engine.runtime.devices.cpu import CPU

log = logging.getLogger(__name__)

_LEAST_CONTEXT = 16
_PROMPT = 8


def cache_limits(family: ChatFamily, device: Device, budget: int) -> CacheLimits:
    config, longest = family.options.config, family.text.max_position_embeddings
    if config.max_context and config.max_context > longest:
        raise StartupError(f"max_context is {config.max_context}, but this model's context is {longest}. Lower it.")
    chunk = config.prefill_chunk_size or device.prefill_chunk
    if device.largest_chunk and chunk > device.largest_chunk:
        raise StartupError(f"prefill_chunk_size is {chunk}. On {device.backend}, use at most {device.largest_chunk}.")
    return CacheLimits(
        budget=budget,
        context=config.max_context or longest,
        chunk=chunk,
        running=config.max_running,
        prefix_bytes=int(config.prefix_cache_mb * 1e6),
        longest_item=family.longest_item,
        largest_tensor=device.largest_tensor,
    )


def make_runner(family: ChatFamily, decoder: Decoder, sessions: Mapping[Component, Any], loan: Loan) -> Runner:
    device = decoder.target.device
    limits = cache_limits(family, device, loan.cache_budget(device))
    runner = decoder.runner(sessions, limits)
    if (longest := runner.cache.limits.context) < limits.context:
        message = "On %s this model's context is at most %d tokens. For all %d, place `text` on the CPU."
        log.warning(message, device.backend, longest, limits.context)
    loan.hold_cache(device, runner.cache.total_bytes)
    _check_context(runner.cache, device, family.options.config)
    dummy_run = DummyRun(runner)
    table, length = dummy_run.table(), min(runner.cache.limits.chunk, _PROMPT)
    for row in (Row(table, 0, range(length), 1), Row(table, length, [0], 1)):  # They take different kernels.
        if not np.isfinite(dummy_run.run([row])).all():
            raise StartupError(
                "The decoder's logits are not finite. Its weights may hold a NaN, as after a training run that "
                "diverged. If they do not, try another Options.precision."
            )
    return runner


def _check_context(cache: CacheConfig, device: Device, config: EngineConfig) -> None:
    limits = cache.limits
    if cache.context == limits.context:
        return
    if device == CPU:
        fix = "raise cpu_cache_gb in engine_config.json"
    elif config.gpu_mem_gb:
        fix = "raise gpu_mem_gb in engine_config.json"
    elif device.free_bytes() is None:
        fix = "set gpu_mem_gb in engine_config.json to what the GPU can spare"
    else:
        fix = "free some of the GPU's memory, or place the encoders on the CPU in engine_config.json"
    message = (
        f"The KV cache ({limits.budget / 1e9:.3g} GB) holds only {cache.context} tokens of the context's "
        f"{limits.context}."
    )
    if cache.context < _LEAST_CONTEXT:
        raise StartupError(f"{message} To start, {fix}.")
    log.warning("%s For more, %s.", message, fix)
