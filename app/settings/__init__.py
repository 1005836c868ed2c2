"""The GEMMA_ variables, from the environment and from .env."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from app.settings.misspellings import misspelled
from app.variables import ENV_FILE, read_env_file, set_variables
from engine import DEFAULT_MODEL, EngineConfig, Options, Precision, StartupError

logger = logging.getLogger(__name__)

_KEY = "GEMMA_API_KEY"
_SECRETS = (_KEY, "HF_TOKEN", "ACCESS_TOKEN")
_FIELDS = {  # Those of `Options` whose setting has another name.
    "vision": "enable_vision",
    "audio": "enable_audio",
    "thinking": "enable_thinking",
    "hub_token": "hf_token",
    "config": "engine_config",
}


def _listed(value: Any) -> Any:
    """Items apart by commas or spaces, or a JSON list of them."""
    return re.findall(r"[^\s,\"']+", re.sub(r'^\[\s*(".*)?\]$', r"\1", value)) if isinstance(value, str) else value


def _origin(value: str) -> str:
    """As a browser spells it: lower case, with no default port and no slash."""
    origin = value.lower().removesuffix("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?", origin):
        raise ValueError("an origin is a scheme and a host with no path, such as http://localhost:3000, or * for all")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _host(value: str) -> str:
    if not re.fullmatch(r"\*|(\*\.)?[a-z0-9_.-]+", value.lower()):
        raise ValueError("give a name with no scheme or port, such as chat.example.com or *.example.com")
    return value.lower()


def _fits_a_header(value: str) -> str:
    if not (value.isascii() and value.isprintable()):
        raise ValueError("it is sent in an HTTP header, so it must be printable ASCII")
    return value


def _expanded(path: Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def _folder(path: Path) -> Path:
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        raise ValueError("there is no such folder")
    return path


_Lowered = BeforeValidator(str.lower)
_Path = Annotated[Path, AfterValidator(_expanded)]
_Model = Annotated[str, AfterValidator(os.path.expanduser)]  # A hub id is no Path.
_Secret = Annotated[str, Field(min_length=1), AfterValidator(_fits_a_header)]


class _Variables(EnvSettingsSource):
    """Those of a mapping, where pydantic-settings' own sources take the process's, or skip a line of .env."""

    def __init__(self, settings: type[BaseSettings], variables: Mapping[str, str]) -> None:
        super().__init__(settings)
        self.env_vars = {name.lower(): _legible(name, value) for name, value in variables.items()}


class Settings(BaseSettings):
    """A field's variable is GEMMA_ and its name in capitals. docs/configuration.md describes them."""

    model_config = SettingsConfigDict(
        frozen=True,
        allow_inf_nan=False,
        extra="ignore",
        enable_decoding=False,
        env_prefix="GEMMA_",
        alias_generator=lambda name: f"GEMMA_{name.upper()}",
        validate_by_name=True,
    )

    model: _Model = DEFAULT_MODEL
    enable_vision: bool = True
    enable_audio: bool = True
    enable_thinking: bool = False
    engine_config: _Path | None = None
    precision: Annotated[Precision, _Lowered] = "auto"
    decoder: Annotated[Literal["auto", "tuned", "published"], _Lowered] = "auto"
    require_gpu: bool = False
    cache_dir: _Path | None = None
    media_dir: Annotated[_Path, AfterValidator(_folder)] | None = None
    allow_private_urls: bool = False
    hf_token: _Secret | None = Field(None, alias="HF_TOKEN", repr=False)
    access_token: _Secret | None = Field(None, alias="ACCESS_TOKEN", repr=False)

    api_key: _Secret | None = Field(None, repr=False)
    cors_origins: Annotated[tuple[Annotated[str, AfterValidator(_origin)], ...], BeforeValidator(_listed)] = ()
    allowed_hosts: Annotated[tuple[Annotated[str, AfterValidator(_host)], ...], BeforeValidator(_listed)] = ()
    max_body_mb: float = Field(150, gt=0, le=4096)

    embedding_model: _Model | None = None
    embedding_truncate: bool = False
    rerank_model: _Model | None = None
    served_name: str | None = None
    adapter: _Model | None = None
    draft_model: _Model | None = None

    url: str | None = Field(None, repr=False)  # It may hold a password.
    """The server that the command line uses. A server itself does not read it."""

    _config: EngineConfig | None = None

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Only `read` looks at variables: an app that is given its settings is not changed by a .env nearby."""
        return (init_settings,)

    @classmethod
    def read(
        cls,
        environment: Mapping[str, str] = os.environ,
        env_file: Path = ENV_FILE,
        *,
        serving: bool = True,
        flags: Mapping[str, object] = {},
    ) -> "Settings":
        """`flags`, by field, outrank the environment, which outranks the file.

        None or an empty value counts as unset, except for the key of a server.
        """
        given_flags = {f"GEMMA_{name.upper()}": str(value) for name, value in flags.items() if value is not None}
        environment = {**environment, **given_flags}
        names, file = [str(field.alias) for field in cls.model_fields.values()], read_env_file(env_file)
        values = set_variables(file, environment)
        _check_names(environment, names, "the environment")
        _check_names(file.values, names, str(env_file))
        if serving and _KEY not in values and (_KEY in environment or file.names_key):
            raise StartupError(
                f"{_KEY} is named in {'the environment' if _KEY in environment else env_file} but has no value, so the "
                f"server would be open to anybody. Set it as {_KEY}=value. To serve without a key, remove it."
            )
        for name in sorted(file.values.keys() - environment.keys() - set(names)):
            if name.startswith(("HF_", "CUDA_")) and name in values:
                logger.warning("%s has no effect in .env. Set it in the environment.", name)
        try:
            return cls(**_Variables(cls, {name: values[name] for name in names if name in values})())
        except ValidationError as error:
            complaints = (_complaint(item, given_flags, environment, env_file) for item in error.errors())
            raise StartupError(" ".join(complaints)) from None

    def options(self) -> Options:
        """What the engine needs of these settings, with engine_config.json read."""
        return Options(
            **self.model_dump(include={field.name for field in fields(Options)}, exclude_none=True),
            vision=self.enable_vision,
            audio=self.enable_audio,
            thinking=self.enable_thinking,
            hub_token=self.hf_token or self.access_token,
            config=self._config or self._read_config(),
        )

    def with_config(self, config: EngineConfig) -> "Settings":
        """The same, with this in place of engine_config.json."""
        settings = self.model_copy()
        settings._config = config
        return settings

    def _read_config(self) -> EngineConfig:
        path = self.engine_config or Path("engine_config.json")
        return EngineConfig.read(path) if self.engine_config or path.exists() else EngineConfig()


def as_variables(message: str) -> str:
    """The engine's messages name its settings as `Options.audio`. Whoever runs the server knows them as variables."""

    def variable(named: re.Match[str]) -> str:
        field = Settings.model_fields.get(_FIELDS.get(named[1], named[1]))
        return str(field.alias) if field else named[0]

    return re.sub(r"\bOptions\.(\w+)", variable, message)


def _legible(name: str, value: str) -> str:
    if "\ufffd" in value:
        raise StartupError(f"{name} has a character that could not be decoded. Save .env as UTF-8.")
    if re.search(r"[\x00-\x1f]", value):
        raise StartupError(
            f"{name} holds a control character. In .env, a backslash between double quotes starts an escape: "
            "write a Windows path without the quotes, or with forward slashes."
        )
    return value


def _check_names(variables: Mapping[str, str], settings: list[str], where: str) -> None:
    complaints = []
    for name, meant in misspelled(variables, settings):
        guess = f" Did you mean GEMMA_{meant}?" if meant else ""
        complaints.append(f"{name} in {where} is not a setting.{guess}")
    if complaints:
        raise StartupError(" ".join([*complaints, "Correct or remove it. docs/configuration.md lists the settings."]))


def _complaint(item: Any, flags: Mapping[str, str], environment: Mapping[str, str], env_file: Path) -> str:
    name = item["loc"][0]
    where = name if environment.get(name, "").strip() else f"{name} in {env_file}"
    if name in flags:
        where = "--" + name.removeprefix("GEMMA_").lower().replace("_", "-")
    value = "wrong" if name in _SECRETS else repr(str(item["input"]))
    reason = "it should be true or false" if item["type"] == "bool_parsing" else item["msg"]
    return f"{where} is {value}: {reason.removeprefix('Value error, ').replace('Input should', 'it should')}."
