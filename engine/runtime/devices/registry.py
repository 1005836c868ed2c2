"""The devices, by the name of their back end."""

from collections.abc import Mapping

from engine.runtime.devices.base import Device
from engine.runtime.devices.cpu import CPU
from engine.runtime.devices.cuda import CUDA
from engine.runtime.devices.webgpu import WEBGPU

DEVICES: Mapping[str, Device] = {device.backend: device for device in (CPU, CUDA, WEBGPU)}
GPUS = [device for device in DEVICES.values() if device.type == "gpu"]
