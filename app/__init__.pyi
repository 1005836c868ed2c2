from .asgi import app
from .factory import create_app

__all__ = ["app", "create_app"]
