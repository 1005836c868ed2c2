"""Attention over the paged KV cache: one interface, and a backend for each way to spell it in a graph."""
