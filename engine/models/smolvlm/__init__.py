"""SmolVLM: a SigLIP encoder that sees an image in tiles, before a Llama text model."""
