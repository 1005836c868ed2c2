"""One package for each HTTP protocol. To add one, list its routers and its error body in registry.py."""
