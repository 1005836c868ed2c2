"""The only importer of ONNX Runtime: devices, sessions, caches and the runners."""

import os

# Both runtimes read this when they are imported, and send telemetry without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
