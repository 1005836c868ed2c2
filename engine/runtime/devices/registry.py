"""The devices, by the name of their back end."""

from collections.abc import Mapping

from engine.runtime.devices.base import Device
from engine.runtime.devices.cpu import CPU
from engine.runtime.devices.cuda import CUDA

DEVICES: Mapping[str, Device] = {device.backend: device for device in (CPU, CUDA)}


def gpu() -> Device:
    """What `"gpu"` stands for in engine_config.json: the first GPU listed."""
    return next(device for device in DEVICES.values() if device.type == "gpu")
