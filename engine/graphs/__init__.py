"""ONNX graphs: our builder, and the sources of its weights."""
