"""Llama and the models that share its architecture, such as SmolLM2."""
