from .config import DEFAULT_MODEL, Component, DeviceType, EngineConfig, Options, Precision, plain_name
from .diagnostics.comparison import compare_devices
from .diagnostics.gpu_report import write_gpu_report
from .diagnostics.hardware import hardware
from .engine import Engine
from .errors import (
    STOPPING,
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
from .loading.memo import Memo
from .loading.survey import describe, estimate_footprint, prepare_listed
from .media.sniffer import file_kind
from .pooling.service import Embeddings, Ranked, Ranking
from .pooling_engine import PoolingEngine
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
from .runtime.host import host_memory
from .speech.pcm import PcmStream
from .speech.transcription import Segment, Speech, Transcription
from .speech.voice_activity import Listener, Utterance, VoiceDetection
from .status import Footprint, ModelInfo, ModelTraits, Placement, PoolingInfo, Report, Stats, served_name
from .text.history import Truncation
from .weights.claims import source_of
from .weights.inventory import StoredModel, delete_stored, stored_models

__all__ = [
    "DEFAULT_MODEL",
    "STOPPING",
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
    "Footprint",
    "Generation",
    "GenerationFailed",
    "Guide",
    "InvalidRequest",
    "Listener",
    "Media",
    "MediaOptions",
    "Memo",
    "Message",
    "Modality",
    "ModelInfo",
    "ModelTraits",
    "NoTemporarySpace",
    "Options",
    "OutOfMemory",
    "Overloaded",
    "Part",
    "PcmStream",
    "Placement",
    "PoolingEngine",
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
    "StoredModel",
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
    "delete_stored",
    "describe",
    "estimate_footprint",
    "file_kind",
    "hardware",
    "host_memory",
    "plain_name",
    "prepare_listed",
    "replies",
    "served_name",
    "source_of",
    "stored_models",
    "write_gpu_report",
]
