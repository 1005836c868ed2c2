"""Text, images, audio and video in, a stream of events out. Usable without the server."""

from engine.config import DEFAULT_MODEL, Component, DeviceType, EngineConfig, Options, Precision
from engine.diagnostics.gpu_report import write_gpu_report
from engine.diagnostics.hardware import hardware
from engine.engine import Engine
from engine.errors import (
    ContextExceeded,
    EngineError,
    GenerationFailed,
    InvalidRequest,
    NoTemporarySpace,
    OutOfMemory,
    Overloaded,
    StartupError,
    TooLarge,
)
from engine.events import Delta, Event, Finished, FinishReason, Reply, Token, replies
from engine.generation import Generation
from engine.inputs.documents.text_files import decode_text
from engine.media.sniffer import file_kind
from engine.pooling.service import Embeddings, Ranked, Ranking
from engine.request import (
    Chat,
    Document,
    Guide,
    Media,
    MediaOptions,
    Message,
    Modality,
    Part,
    RawPrompt,
    Request,
    Role,
    Sampling,
    Tool,
    ToolCall,
)
from engine.speech.pcm import PcmStream
from engine.speech.transcription import Segment, Speech, Transcription
from engine.speech.voice_activity import Listener, Utterance, VoiceDetection
from engine.status import ModelInfo, Placement, PoolingInfo, Report, Stats
from engine.text.history import Truncation

__all__ = [
    "DEFAULT_MODEL",
    "Chat",
    "Component",
    "ContextExceeded",
    "Delta",
    "DeviceType",
    "Document",
    "Embeddings",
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
    "Listener",
    "Media",
    "MediaOptions",
    "Message",
    "Modality",
    "ModelInfo",
    "NoTemporarySpace",
    "Options",
    "OutOfMemory",
    "Overloaded",
    "Part",
    "PcmStream",
    "Placement",
    "PoolingInfo",
    "Precision",
    "Ranked",
    "Ranking",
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
    "Truncation",
    "Utterance",
    "VoiceDetection",
    "decode_text",
    "file_kind",
    "hardware",
    "replies",
    "write_gpu_report",
]
