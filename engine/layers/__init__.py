"""The graph builder: attention, MLP, norms and rotary embeddings."""
