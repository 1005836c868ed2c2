"""Start-up: place the components, choose a decoder that proves itself, and warm everything up."""
