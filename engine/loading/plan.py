"""What to load: where each of a family's components may run, and in which ways."""

import logging

from engine.config import Component
from engine.errors import StartupError
from engine.models.family import GPU_ONLY, Candidate, Family
from engine.runtime.devices.base import Device
from engine.runtime.devices.cpu import CPU
from engine.runtime.devices.registry import DEVICES

log = logging.getLogger(__name__)


class Plan:
    """Making one downloads the files of each component's first choice, and loads nothing."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.gpu_identity = ""
        """Empty unless a GPU is used."""
        devices = self._place()
        self.candidates = {component: self._candidates(component, device) for component, device in devices.items()}
        """Each component's, best first."""
        if "embed_tokens" in devices and not family.options.config.embed and devices["decoder"] != CPU:
            (beside_decoder,) = family.candidates("embed_tokens", devices["decoder"])
            self.candidates["embed_tokens"] = [family.reference(beside_decoder)]  # On the CPU, in that precision.
        for component, (first, *_) in self.candidates.items():
            family.sources(component, first.target)

    def download(self) -> None:
        """Also fetch what the CPU would need, in case a component fails its check on the GPU."""
        for component, candidates in self.candidates.items():
            if on_cpu := [candidate for candidate in candidates if candidate.target.device == CPU]:
                self.family.sources(component, on_cpu[0].target)
        self.family.pin()

    def _place(self) -> dict[Component, Device]:
        options = self.family.options
        gpu = DEVICES[options.config.gpu_backend]
        devices = {name: CPU if options.config.device(name) == "cpu" else gpu for name in self.family.components}
        if gpu not in devices.values():
            return devices
        found = gpu.detect()
        if found.works:
            self.gpu_identity = found.detail + found.driver
            return devices
        if options.require_gpu:
            raise StartupError(f"Options.require_gpu is set, but {found.detail}. To run on the CPU, unset it.")
        named = "gpu_backend" in options.config.model_fields_set
        level = logging.WARNING if found.has_driver or named else logging.INFO
        log.log(level, "Running on the CPU: %s.", found.detail)
        return dict.fromkeys(devices, CPU)

    def _candidates(self, component: Component, device: Device) -> list[Candidate]:
        options = self.family.options
        candidates = self.family.candidates(component, device)
        must_stay = options.require_gpu or (component == "decoder" and options.decoder != "auto")
        if device != CPU and not must_stay:
            candidates += self.family.candidates(component, CPU)
        if not candidates:
            raise StartupError(
                f"{component} would run on the CPU, which has no {GPU_ONLY} kernels. Unset Options.precision, or set "
                "`precision` in engine_config.json for the components that are on a GPU."
            )
        return candidates
