"""Stands the CPU in for a GPU."""

from engine.runtime.devices.base import Detection, Device
from engine.runtime.devices.cpu import CPU
from engine.runtime.devices.cuda import Cuda


def run_cuda_on_the_cpu(patch):
    """`patch` is like setattr."""
    patch(Cuda, "provider", CPU.provider)
    patch(Cuda, "memory", "cpu")
    patch(Cuda, "configure", Device.configure)


def detect_a_gpu(patch):
    patch(Cuda, "detect", lambda _: Detection(True, True, "a pretend GPU"))
