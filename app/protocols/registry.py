"""Every protocol's routes."""

from fastapi import APIRouter

from app.protocols import rerank
from app.protocols.anthropic import messages
from app.protocols.ollama import embed as ollama_embed
from app.protocols.ollama import generate as ollama_generate
from app.protocols.ollama import models as ollama_models
from app.protocols.openai import chat, completions, embeddings, models, tokens
from app.protocols.openai.audio import routes as audio
from app.protocols.openai.realtime import routes as realtime
from app.protocols.openai.responses import routes as responses
from app.protocols.sglang import control, generate

routers: list[APIRouter] = [
    chat.router,
    completions.router,
    responses.router,
    audio.router,
    realtime.router,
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
