"""A checkpoint with a PEFT adapter merged in, as each tensor is read."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from pydantic import Field, field_validator

from engine.errors import StartupError
from engine.model_config import Config
from engine.weights.checkpoint import Checkpoint
from engine.weights.matrix import row_ranges

HEAD = "lm_head.weight"
_TABLE = "embed_tokens.weight"
_MERGE = "Merge it with PEFT's merge_and_unload, and set Options.model to the saved folder."
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\.(?:lora_(?:embedding_)?(?P<factor>[AB])(?:\.weight)?"
    r"|lora_(?P<lengths>magnitude_vector)(?:\.weight)?|token_adapter\.trainable_tokens_(?P<rows>delta)"
    r"|(?:token_adapter\.)?(?:base_layer\.)?(?P<whole>[a-z_]+))"
)
_WRAPPERS = {"model", "language_model", "text_model", "vision_model", "linear"}
"""Parts of a name that differ between the classes and versions of transformers."""


class LoraConfig(Config):
    """adapter_config.json. What is refused here is not a plain sum of weights."""

    peft_type: Literal["LORA"]
    base_model_name_or_path: str = ""
    revision: str = ""
    """That of the base."""
    lora_alpha: float = 8
    use_rslora: bool = False
    alpha_pattern: dict[re.Pattern[str], float] = Field(default={})
    ensure_weight_tying: bool = False
    trainable_token_indices: list[int] | dict[str, list[int]] = Field(default=[])
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    """The others change the base model's weights too."""
    fan_in_fan_out: Literal[False] = False
    lora_bias: Literal[False] = False
    use_qalora: Literal[False] = False
    use_bdlora: None = None
    alora_invocation_tokens: None = None
    arrow_config: None = None
    layer_replication: None = None

    @field_validator("use_bdlora", mode="before")
    @classmethod
    def _false_is_unset(cls, given: object) -> object:
        return given or None

    def scale(self, module: str, rank: int) -> float:
        patterns = (alpha for key, alpha in self.alpha_pattern.items() if re.match(rf"(.*\.)?({key.pattern})$", module))
        return next(patterns, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def tokens(self, module: str) -> list[int]:
        if isinstance(given := self.trainable_token_indices, list):
            return given
        return next((ids for name, ids in given.items() if module.endswith(name)), [])


class Adapted(Checkpoint):
    def __init__(
        self, base: Checkpoint, adapter: Checkpoint, config: LoraConfig, tied: bool, unused: Callable[[str], bool]
    ) -> None:
        """If `tied`, HEAD is a tensor of its own, since an adapter may change it or the embedding table alone.

        `unused` tells the names that the model never reads, and that a checkpoint may therefore lack.
        """
        super().__init__(base.files)
        self._adapter, self._config = adapter, config
        self.files += adapter.files
        self.identity = config.model_dump_json()
        names = {_plain(name): name for name in base}
        self._aliases = {HEAD: names[_TABLE]} if tied and HEAD not in names else {}
        names |= {alias: alias for alias in self._aliases}
        self._changes = defaultdict[str, dict[str, str]](dict)
        """For each tensor, the adapter's keys by their role: a group's name in _KEY, or A or B."""
        for key in adapter:
            found = _KEY.fullmatch(key)
            plain = _plain(f"{found['module']}.{found['whole'] or 'weight'}") if found else key
            if found and plain in names:
                role = found["factor"] or next(role for role in ("lengths", "rows", "whole") if found[role])
                self._changes[names[plain]][role] = key
            elif not unused(plain):
                raise StartupError(
                    f"The adapter's {key} fits no weight of the model. Set Options.model to the model that it was "
                    f"trained on, which its adapter_config.json calls {config.base_model_name_or_path!r}."
                )
        # PEFT always ties trained tokens, and the rest only when told to.
        if tied and names[HEAD] not in self._changes:
            table = self._changes.get(names[_TABLE], {})
            shared = {role: key for role, key in table.items() if config.ensure_weight_tying or role == "rows"}
            self._changes |= {names[HEAD]: shared} if shared else {}
        for name, keys in self._changes.items():
            self._check(name, keys)

    def __contains__(self, name: str) -> bool:
        return name in self._aliases or super().__contains__(name)

    def shape(self, name: str) -> tuple[int, ...]:
        return super().shape(self._aliases.get(name, name))

    def in_place(self, name: str) -> ir.ExternalTensor | None:
        return None if name in self._changes else super().in_place(name)

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        keys, adapter = self._changes.get(name, {}), self._adapter
        stored = (
            adapter.read(keys["whole"], rows) if "whole" in keys else super().read(self._aliases.get(name, name), rows)
        )
        if keys.keys() <= {"whole"}:
            return stored
        weight, rows = stored.astype(np.float32).reshape(len(stored), -1), rows or range(len(stored))
        some = slice(rows.start, rows.stop)
        if "A" in keys:
            left, right = self._factors(keys)
            weight += self._config.scale(_module(keys["A"]), len(right)) * left[some].astype(np.float32) @ right
        if "lengths" in keys:
            lengths = adapter.read(keys["lengths"]).astype(np.float32).reshape(-1, 1)[some]
            weight *= lengths / np.linalg.norm(weight, axis=1, keepdims=True)
        if "rows" in keys:
            for id, row in zip(self._config.tokens(_module(keys["rows"])), adapter.read(keys["rows"]), strict=True):
                if id in rows:
                    weight[id - rows.start] = row
        return weight.reshape(stored.shape)

    def _factors(self, keys: Mapping[str, str]) -> tuple[NDArray[Any], NDArray[np.float32]]:
        """[outputs, rank] and [rank, inputs]. A table's are stored the other way around."""
        a, b = (factor.reshape(len(factor), -1) for factor in map(self._adapter.read, (keys["A"], keys["B"])))
        left, right = (a.T, b.T) if "lora_embedding" in keys["A"] else (b, a)
        return left, right.astype(np.float32)

    def _pieces(self, key: str) -> Iterable[range]:
        rows, *rest = self._adapter.shape(key) or (1,)
        return row_ranges(rows, math.prod(rest))

    def _check(self, name: str, keys: Mapping[str, str]) -> None:
        shapes, whole = {role: self._adapter.shape(key) for role, key in keys.items()}, self.shape(name)
        outputs, inputs, key = math.prod(whole[:1]), math.prod(whole[1:]), next(iter(keys.values()))
        if "lengths" in keys and "lora_embedding" in keys.get("A", ""):
            raise StartupError(f"The adapter has DoRA on an embedding table, which is not implemented. {_MERGE}")
        if ("A" in keys) != ("B" in keys):
            raise StartupError(f"The adapter has {key} without its matching lora_A or lora_B. Save it again.")
        for each in keys.values():
            if not all(np.isfinite(self._adapter.read(each, rows)).all() for rows in self._pieces(each)):
                raise StartupError(
                    f"The adapter's {each} holds numbers that are not finite, as after a training run that diverged. "
                    "Use an earlier checkpoint of it."
                )
        fits = shapes.get("whole", whole) == whole and math.prod(shapes.get("lengths", [outputs])) == outputs
        if "A" in keys:
            left, right = self._factors(keys)
            fits &= (*left.shape, right.shape[1]) == (outputs, len(right), inputs)
        if "rows" in keys:
            ids = self._config.tokens(_module(keys["rows"]))
            fits &= shapes["rows"] == (len(ids), inputs) and max(ids, default=0) < outputs
        if not fits:
            raise StartupError(
                f"The adapter's {key} does not fit {name}, whose shape is {list(whole)}. Set Options.model to the "
                f"model that it was trained on. If training added tokens: {_MERGE}"
            )


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _module(key: str) -> str:
    found = _KEY.fullmatch(key)
    assert found
    return found["module"]
