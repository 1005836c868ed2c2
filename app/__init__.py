"""The HTTP server: `uvicorn app:app`. Importing it reads no setting and loads no model; start-up does both."""

from app.factory import create_app

app = create_app()

__all__ = ["app", "create_app"]
