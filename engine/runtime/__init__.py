"""The only importer of ONNX Runtime: devices, sessions and their memory."""

import os

# Both runtimes read this when they are imported, and send telemetry without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# The CPU's flash attention takes twice as long as its plain attention for one position, and no less for a prompt.
os.environ.setdefault("ORT_GQA_DISABLE_FLASH_ATTENTION", "1")
