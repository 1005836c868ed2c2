"""Gemma 4, from its published ONNX export."""
