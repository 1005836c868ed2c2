"""What the protocols share: wire types, the exchange with the engine, errors, streaming, messages and tools."""
