"""Which components are loaded, on which device, and how much memory is left for the caches."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Protocol

from engine.config import Component, Device, EngineConfig
from engine.errors import StartupError
from engine.models.family import Family
from engine.runtime import cuda, host
from engine.runtime.graph import Target

log = logging.getLogger(__name__)

GPU_ONLY = "bf16"
FOR_GPU_ONLY = "quantized"
"""Stands in where there are no bf16 kernels. Its activations have the same range, in a quarter of fp32's memory."""
_GPU_ACTIVATIONS = 1.5e9
"""Left free for the decoder's steps, and for what the encoders take beyond their warm-up."""
_ACTIVATIONS: Mapping[Component, float] = {"decoder": 1e9, "vision_encoder": 1e9, "embed_tokens": 0.2e9}
_OTHER_ACTIVATIONS = 0.5e9
_LEAST_CPU_CACHE = 256e6


class Loaded(Protocol):
    """A component in memory, whichever runtime holds it."""

    device: Device
    weight_bytes: int
    seconds: float
    runs: int


def components(family: Family) -> list[Component]:
    switches = {"vision_encoder": family.options.vision, "audio_encoder": family.options.audio}
    return [*family.text_components, *(encoder for encoder in family.encoders if switches[encoder])]


def place(family: Family) -> tuple[dict[Component, Device], str]:
    """Each component's device, and the GPU's description if one is used."""
    options = family.options
    wanted = {component: options.config.device(component) or "gpu" for component in components(family)}
    if "gpu" not in wanted.values():
        return wanted, ""
    found = cuda.inspect()
    if found.works:
        return wanted, found.detail
    if options.require_gpu:
        raise StartupError(f"Options.require_gpu is set, but {found.detail}. To run on the CPU, unset it.")
    log.log(logging.WARNING if found.has_driver else logging.INFO, "Running on the CPU: %s.", found.detail)
    return dict.fromkeys(wanted, "cpu"), ""


def target(family: Family, component: Component, device: Device) -> Target:
    precision = family.precision(component, device)
    if device == "cpu" and component != "embed_tokens" and precision == GPU_ONLY:
        raise StartupError(
            f"{component} would run on the CPU, which has no {GPU_ONLY} kernels. Unset Options.precision, or set "
            "`precision` in engine_config.json for the components that are on a GPU."
        )
    int8 = precision.startswith("q") and device == "cpu" and family.options.config.int8_activations
    return Target(device, precision, int8, family.kernels if int8 and component != "embed_tokens" else None)


def exact(target: Target) -> Target:
    """The same weights on the CPU's stock kernels, with no int8: what a check compares with."""
    return Target("cpu", FOR_GPU_ONLY if target.precision == GPU_ONLY else target.precision)


def wider(family: Family, component: Component) -> Target:
    """What `auto` means on the CPU has float32 activations. Some GPUs lack bf16, and some kernels overflow in fp16."""
    return Target("gpu", family.precision(component, "cpu"))


def tuned_targets(best: Target, bidirectional: bool) -> list[Target]:
    """The ways to run the tuned decoder on one device and in one precision, fastest first."""
    plain, first = Target(best.device, best.precision), [best]
    # PagedAttention takes neither a float32 cache nor pictures whose tokens see each other.
    if best.device == "gpu" and best.precision != "fp32" and not bidirectional:
        first = [replace(plain, paged_attention=True, cuda_graphs=graphs) for graphs in (True, False)]
    return list(dict.fromkeys([*first, replace(best, kernels=None), plain]))


def decoder_attempts(family: Family, first: Target) -> list[tuple[Target, str]]:
    """Where to try the decoder, and which: tuned, published or either (auto). Best first."""
    options, wanted = family.options, family.options.decoder
    if first.device == "cpu":
        return [(first, wanted)]
    second = wider(family, "decoder")
    attempts = [(each, "tuned") for each in dict.fromkeys([first, second]) if wanted != "published"]
    if family.has_published_decoder and wanted != "tuned":
        attempts.append((first, "published"))
    if not options.require_gpu and wanted == "auto" and second.precision != GPU_ONLY:
        attempts.append((target(family, "decoder", "cpu"), wanted))
    return attempts


class GpuShares:
    """Divides `gpu_mem_gb`. Each session has an arena of its own, so each gets a limit, and the KV cache the rest."""

    def __init__(self, config: EngineConfig, weights: Mapping[Component, int]) -> None:
        """`weights` holds the sizes of the components that are bound for the GPU."""
        self.sessions: dict[Component, int] = {}
        self.cache: int | None = None
        if config.gpu_mem_gb is None or not weights:
            return
        if (spare := int(config.gpu_mem_gb * 1e9) - sum(weights.values())) <= 0:
            sizes = ", ".join(f"{component} {size / 1e9:.3g} GB" for component, size in weights.items())
            raise StartupError(
                f"gpu_mem_gb is {config.gpu_mem_gb:g}, less than the weights need ({sizes}). Raise it, or place "
                "components on the CPU."
            )
        wanted = {component: _ACTIVATIONS.get(component, _OTHER_ACTIVATIONS) for component in weights}
        granted = min(1, spare / 2 / sum(wanted.values()))
        self.sessions = {component: weights[component] + int(granted * wanted[component]) for component in weights}
        self.cache = int(config.gpu_mem_gb * 1e9) - sum(self.sessions.values())


def cache_budget(config: EngineConfig, device: Device, sessions: Iterable[Loaded], shares: GpuShares) -> int:
    """Bytes for the KV cache, once the sessions are loaded."""
    if device == "cpu":
        weights = sum(session.weight_bytes for session in sessions if session.device == device)
        default = max((host.memory() - weights) / 2, _LEAST_CPU_CACHE)
        return int(default if config.cpu_cache_gb is None else config.cpu_cache_gb * 1e9)
    free = cuda.Driver().free_bytes()
    return int(min(free - min(_GPU_ACTIVATIONS, free / 2), shares.cache or free))
