"""Text models in a folder made for onnxruntime-genai."""
