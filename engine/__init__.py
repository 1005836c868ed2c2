"""Text, images, audio and video in, a stream of events out. Usable without the server."""

from engine.config import DEFAULT_MODEL, Component, Device, EngineConfig, Options, Precision
from engine.engine import Engine
from engine.errors import EngineError, GenerationFailed, InvalidRequest, OutOfMemory, Overloaded, StartupError, TooLarge
from engine.events import Delta, Event, Finished, FinishReason, Reply, Token, replies
from engine.generation import Generation
from engine.request import (
    Chat,
    Guide,
    Media,
    MediaOptions,
    Message,
    Modality,
    RawPrompt,
    Request,
    Role,
    Sampling,
    Tool,
    ToolCall,
)
from engine.runtime.report import hardware
from engine.status import ModelInfo, Placement, Report, Stats
from engine.transcription import Segment, Speech, Transcription

__all__ = [
    "DEFAULT_MODEL",
    "Chat",
    "Component",
    "Delta",
    "Device",
    "Engine",
    "EngineConfig",
    "EngineError",
    "Event",
    "FinishReason",
    "Finished",
    "Generation",
    "GenerationFailed",
    "Guide",
    "InvalidRequest",
    "Media",
    "MediaOptions",
    "Message",
    "Modality",
    "ModelInfo",
    "Options",
    "OutOfMemory",
    "Overloaded",
    "Placement",
    "Precision",
    "RawPrompt",
    "Reply",
    "Report",
    "Request",
    "Role",
    "Sampling",
    "Segment",
    "Speech",
    "StartupError",
    "Stats",
    "Token",
    "TooLarge",
    "Tool",
    "ToolCall",
    "Transcription",
    "hardware",
    "replies",
]
