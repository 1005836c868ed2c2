"""Every protocol's routes."""

from fastapi import APIRouter

from app.openai import chat, models

routers: list[APIRouter] = [chat.router, models.router]
