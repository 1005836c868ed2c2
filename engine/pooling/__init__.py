"""Embeddings and reranking: models that read a whole text and give one vector or one score."""
