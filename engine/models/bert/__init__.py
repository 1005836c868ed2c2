"""Embedding and reranking models: our BERT over their weights, or their ONNX export."""
