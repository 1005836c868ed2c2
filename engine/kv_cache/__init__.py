"""The KV cache: blocks, block tables and the prefix cache."""
