"""The one owner of the process's threads and memory. Each loaded model holds a loan of them."""

import logging
import weakref
from collections.abc import Mapping

from engine.config import Component, EngineConfig
from engine.errors import StartupError
from engine.runtime import host
from engine.runtime.devices.base import Device
from engine.runtime.devices.cpu import CPU
from engine.runtime.session import Executable

log = logging.getLogger(__name__)

_GPU_ACTIVATIONS = 1.5e9
"""Left free for the decoder's steps, and for what the encoders take beyond their warm-up."""
_ACTIVATIONS: Mapping[Component, float] = {
    "decoder": 1e9,
    "vision_encoder": 1e9,
    "embed_tokens": 0.2e9,
    "drafter": 0.3e9,
}
_OTHER_ACTIVATIONS = 0.5e9
_LEAST_CPU_CACHE = 256e6
_BLIND_GPU_CACHE = 1e9
"""The default on a GPU that cannot tell its free memory."""

_loans: "weakref.WeakSet[Loan]" = weakref.WeakSet()


def lent(device: Device) -> int:
    """Bytes that the process's models hold on a device."""
    return sum(loan.held(device) for loan in list(_loans))


class Loan:
    """One model's threads and memory."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.threads = host.threads(config.threads)
        if config.threads and config.threads > self.threads:
            message = "threads is %d, but only %d can run at once on this machine, so it is lowered to that."
            log.warning(message, config.threads, self.threads)
        self._activations: dict[Component, int] = {}
        self._held: dict[str, tuple[Device, int]] = {}
        _loans.add(self)

    def held(self, device: Device) -> int:
        return sum(size for place, size in list(self._held.values()) if place == device)

    def reserve(self, executables: Mapping[Component, Executable]) -> None:
        """Count the components' weights, in place of any earlier ones, and divide `gpu_mem_gb` among them."""
        self._held = {name: (each.target.device, each.graph.weight_bytes) for name, each in executables.items()}
        self._activations = {}
        on_gpu = {name: each for name, each in executables.items() if each.target.device != CPU}
        if self._config.gpu_mem_gb is None or not on_gpu:
            return
        gpu = next(iter(on_gpu.values())).target.device
        if (spare := self._gpu_allowance(gpu)) <= 0:
            sizes = [f"{name} {each.graph.weight_bytes / 1e9:.3g} GB" for name, each in on_gpu.items()]
            if others := lent(gpu) - self.held(gpu):
                sizes.append(f"other models {others / 1e9:.3g} GB")
            raise StartupError(
                f"gpu_mem_gb is {self._config.gpu_mem_gb:g}, less than the weights need ({', '.join(sizes)}). "
                "Raise it, or place components on the CPU."
            )
        # Each session has an arena of its own, so each gets a limit. At least half is left for the KV cache.
        wanted = {name: _ACTIVATIONS.get(name, _OTHER_ACTIVATIONS) for name in on_gpu}
        granted = min(1, spare / 2 / sum(wanted.values()))
        for name, size in wanted.items():
            self._activations[name] = int(granted * size)
            self._held[name] = gpu, on_gpu[name].graph.weight_bytes + self._activations[name]

    def session_limit(self, component: Component) -> int | None:
        """None unless the component is on a GPU and `gpu_mem_gb` is set."""
        return self._held[component][1] if component in self._activations else None

    def cache_budget(self, device: Device) -> int:
        """Bytes for the KV cache. On a GPU that is most of what is free, so ask once the sessions are open."""
        if device == CPU:
            if self._config.cpu_cache_gb is not None:
                return int(self._config.cpu_cache_gb * 1e9)
            return int(max((host.memory() - lent(CPU)) / 2, _LEAST_CPU_CACHE))
        if (free := device.free_bytes()) is None:  # Its memory may be the host's.
            modest = int(min(_BLIND_GPU_CACHE, CPU.free_bytes() / 4))
            return modest if self._config.gpu_mem_gb is None else self._gpu_allowance(device)
        budget = int(free - min(_GPU_ACTIVATIONS, free / 2))
        return budget if self._config.gpu_mem_gb is None else min(budget, self._gpu_allowance(device))

    def hold_cache(self, device: Device, size: int) -> None:
        self._held["KV cache"] = device, size

    def close(self) -> None:
        self._held = {}

    def _gpu_allowance(self, gpu: Device) -> int:
        assert self._config.gpu_mem_gb
        return int(self._config.gpu_mem_gb * 1e9) - lent(gpu)
