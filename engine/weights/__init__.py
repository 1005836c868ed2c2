"""Sources of weights, and their conversion, quantization and packing."""
