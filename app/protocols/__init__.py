"""One package for each HTTP protocol. To add one, write its routers and its error body, and list them in registry.py."""
