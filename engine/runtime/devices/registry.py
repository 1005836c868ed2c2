"""The back end that `"gpu"` stands for in engine_config.json."""

from engine.runtime.devices.base import Device
from engine.runtime.devices.cuda import CUDA


def gpu() -> Device:
    return CUDA
