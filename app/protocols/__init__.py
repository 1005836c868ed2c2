"""One package for each HTTP protocol. To add one, write its router and list it in registry.py."""
