"""The HTTP server: `uvicorn app:app`. Importing it reads no setting and loads no model; start-up does both.

__init__.pyi lists the public names. Each is imported at its first use, since the command line often needs no server.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
