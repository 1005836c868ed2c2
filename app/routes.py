"""Every protocol's routes."""

from fastapi import APIRouter

from app import rerank
from app.anthropic import messages
from app.ollama import embed as ollama_embed
from app.ollama import generate as ollama_generate
from app.ollama import models as ollama_models
from app.openai import audio, chat, completions, embeddings, models, responses, tokens
from app.sglang import control, generate

routers: list[APIRouter] = [
    chat.router,
    completions.router,
    responses.router,
    audio.router,
    embeddings.router,
    rerank.router,
    models.router,
    tokens.router,
    generate.router,
    control.router,
    messages.router,
    ollama_generate.router,
    ollama_embed.router,
    ollama_models.router,
]
