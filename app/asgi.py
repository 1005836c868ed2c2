"""The application that `uvicorn app:app` serves."""

from app.factory import create_app

app = create_app()
