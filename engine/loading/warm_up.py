"""Gives the decoder its KV cache, and its first steps."""

import logging
from collections.abc import Callable, Mapping

import numpy as np

from engine.config import Device
from engine.core.batch import Row
from engine.errors import StartupError
from engine.kv_cache.config import Limits
from engine.models.family import Family
from engine.runner.base import Rehearsal, Runner

log = logging.getLogger(__name__)

_CHUNKS: Mapping[Device, int] = {"cpu": 256, "gpu": 1024}
_LEAST_CONTEXT = 16
_PROMPT = 8


def limits(family: Family, device: Device, budget: int) -> Limits:
    config, longest = family.options.config, family.text.max_position_embeddings
    if config.max_context and config.max_context > longest:
        raise StartupError(f"max_context is {config.max_context}, but this model's context is {longest}. Lower it.")
    chunk, prefix_bytes = config.prefill_chunk_size or _CHUNKS[device], int(config.prefix_cache_mb * 1e6)
    return Limits(budget, config.max_context or longest, chunk, config.max_running, prefix_bytes, family.longest_item)


def warm_runner(make: Callable[[Limits], Runner], family: Family, device: Device, budget: int) -> Runner:
    runner = make(limits(family, device, budget))
    context, chunk = runner.cache.limits.context, runner.cache.limits.chunk
    if runner.cache.context < context:
        mend = f"raise {'gpu_mem_gb' if device == 'gpu' else 'cpu_cache_gb'} in engine_config.json"
        if device == "gpu" and not family.options.config.gpu_mem_gb:
            mend = "free some of the GPU's memory, or place the encoders on the CPU in engine_config.json"
        message = f"The caches' {budget / 1e9:.3g} GB hold {runner.cache.context} tokens of the context's {context}."
        if runner.cache.context < _LEAST_CONTEXT:
            raise StartupError(f"{message} To start, {mend}.")
        log.warning("%s For more, %s.", message, mend)
    rehearsal, length = Rehearsal(runner), min(chunk, _PROMPT)
    table = rehearsal.table()
    for row in (Row(table, 0, range(length), 1), Row(table, length, [0], 1)):  # They take different kernels.
        if not np.isfinite(rehearsal.run([row])).all():
            raise StartupError("The decoder's logits are not finite. Try another Options.precision.")
    return runner
