"""Gemma 3, from its safetensors."""
