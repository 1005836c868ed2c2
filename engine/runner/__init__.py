"""Runners turn a batch into logits, and media into embeddings."""
