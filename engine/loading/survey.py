"""What can be known of a chat model without loading it."""

import contextlib
from dataclasses import replace

from engine.config import Options
from engine.errors import EngineError
from engine.loading.chat_model import MODALITIES, read_language
from engine.loading.loader import as_startup_errors
from engine.loading.memo import Memo
from engine.loading.plan import Plan
from engine.models.family import Candidate, Family
from engine.models.registry import open_family
from engine.status import Footprint, ModelTraits, Placement, served_name
from engine.text.tokenizer import parsed_backend
from engine.weights.export import UnknownLayout
from engine.weights.manifest import ADAPTER_CONFIG, ModelFiles
from engine.weights.stamps import Contents


def describe(options: Options) -> ModelTraits:
    """It fetches only the model's small files. Raises StartupError."""
    with as_startup_errors(options.model):
        family = open_family(replace(options, thinking=False))
        _, chat_format, decoding = read_language(family)
        longest = family.text.max_position_embeddings
        return ModelTraits(
            name=served_name(options),
            architecture=family.architecture,
            context=min(longest, options.config.max_context or longest),
            modalities=frozenset(kind for name in family.components for kind in MODALITIES.get(name, ())),
            tools=chat_format.tools,
            thinking=chat_format.thinking,
            defaults=decoding.defaults,
        )


def estimate_footprint(options: Options, memo: Memo) -> Footprint:
    """If each component's first choice works. It fetches and converts the weights, and loads none."""
    with as_startup_errors(options.model):
        family = open_family(options)
        return Footprint.of({name: _placement(family, each, memo) for name, each in Plan(family).candidates.items()})


def _placement(family: Family, candidates: list[Candidate], memo: Memo) -> Placement:
    for candidate in candidates:
        with contextlib.suppress(UnknownLayout):
            target, nbytes = candidate.target, memo.build(family, candidate, family.build).graph.weight_bytes
            return Placement(target.device.type, target.precision, nbytes, target.device.backend)
    return Placement("cpu", "", 0, "cpu")  # Loading says what is wrong.


def prepare_listed(options: Options) -> None:
    """Claim its files, and parse its tokenizer if that is on this machine, which later would stop other streams."""
    names = [name for name in (options.adapter, options.model) if name]
    for name in names:
        with contextlib.suppress(EngineError, OSError):  # Loading meets it again, and reports it.
            files = ModelFiles(name, Contents(options.cache_dir), offline=True)
            base = files.optional_json(ADAPTER_CONFIG).get("base_model_name_or_path")
            if isinstance(base, str) and names == [name]:
                names.append(base)
            parsed_backend(*files.fetch(["tokenizer.json"]))
