"""Text, images, audio and video in, a stream of events out. Usable without the server.

__init__.pyi lists the public names. Each is imported at its first use, so that the command line and the child
processes load only what they need.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
