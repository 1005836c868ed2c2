"""A script that tries WebGPU, in a process that a driver may crash. It prints a Detection as JSON.

In place of its `driver` come the paths of the libraries that were loaded, the driver's among them.
Its stdin is a model that squares the matrix `x`. It imports nothing of the engine, which would triple its time.
"""

import ctypes
import json
import re
import sys

import numpy as np
import onnxruntime
import psutil

_SIDE = 8


def _detect(model: bytes) -> tuple[bool | str, ...]:
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        return False, False, "the WebGPU plug-in is missing. Run `uv sync`, or `pip install onnxruntime-ep-webgpu`"
    if sys.platform == "linux":
        try:
            ctypes.CDLL("libvulkan.so.1")
        except OSError:
            return False, False, "WebGPU needs the Vulkan loader, libvulkan.so.1. Install it, as in Debian's libvulkan1"
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    listed = [each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.get_ep_name()]
    if not listed:
        return False, False, "WebGPU sees no GPU. If there is one, install its driver"
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(listed[:1], {})
    x = np.arange(_SIDE**2, dtype=np.float32).reshape(_SIDE, _SIDE)
    try:
        session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
        (y,) = session.run(None, {"x": x})
    except Exception as error:
        cause = str(error).strip().rpartition(". ")[2]  # It follows a path and a C++ signature.
        return False, True, f"WebGPU does not start ({' '.join(cause.split())}). Update the GPU's driver"
    if not np.array_equal(y, x @ x):
        return False, True, "WebGPU multiplies a small matrix wrongly. Update the GPU's driver"
    return True, True, " or ".join(_name(each.device) for each in listed), *_libraries()


def _libraries() -> list[str]:
    """macOS does not list them."""
    mapped = [] if psutil.MACOS else psutil.Process().memory_maps()
    return [each.path for each in mapped if re.search(r"\.(so[.\d]*|dll)$", each.path, re.IGNORECASE)]


def _name(device: onnxruntime.OrtHardwareDevice) -> str:
    if device.type == onnxruntime.OrtHardwareDeviceType.CPU:
        return "a software adapter"
    return str(device.metadata.get("Description") or f"{device.vendor} {device.vendor_id:04x}:{device.device_id:04x}")


if __name__ == "__main__":
    print(json.dumps(_detect(sys.stdin.buffer.read())), flush=True)
