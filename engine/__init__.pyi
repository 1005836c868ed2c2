from .config import DEFAULT_MODEL, Component, DeviceType, EngineConfig, Options, Precision
from .diagnostics.comparison import compare_devices
from .diagnostics.gpu_report import write_gpu_report
from .diagnostics.hardware import hardware
from .engine import Engine
from .errors import (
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
from .events import Delta, Event, Finished, FinishReason, Reply, Token, replies
from .generation import Generation
from .inputs.documents.text_files import decode_text
from .media.sniffer import file_kind
from .pooling.service import Embeddings, Ranked, Ranking
from .request import (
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
from .speech.pcm import PcmStream
from .speech.transcription import Segment, Speech, Transcription
from .speech.voice_activity import Listener, Utterance, VoiceDetection
from .status import ModelInfo, Placement, PoolingInfo, Report, Stats
from .text.history import Truncation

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
    "compare_devices",
    "decode_text",
    "file_kind",
    "hardware",
    "replies",
    "write_gpu_report",
]
