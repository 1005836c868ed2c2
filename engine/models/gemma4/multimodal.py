"""What stands in a Gemma 4 prompt for an image, a sound or a video."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
from PIL import Image

from engine.errors import InvalidRequest, StartupError
from engine.inputs.multimodal import Encoder
from engine.inputs.vision import (
    OMIT_SOUNDTRACK,
    VISION_OFF,
    Pieces,
    check_room,
    length,
    look,
    picture_bytes,
    picture_key,
    unheard,
    wants_soundtrack,
    watch,
)
from engine.media.audio import Samples, check_samples, open_sound, split
from engine.media.faults import blaming
from engine.media.lease import Lease
from engine.media.sources import Sources
from engine.media.timeline import Pace
from engine.media.video import NoPicture
from engine.media.visuals import Still, open_visual
from engine.media.warm import warm_up_sound, warm_up_visuals
from engine.model_config import Config, TextConfig
from engine.models.gemma4.audio import Features
from engine.models.gemma4.vision import BUDGETS, Patches, Vision
from engine.request import Media, MediaOptions, Modality
from engine.text.prompt import Expansion, MultiModalItem

_TOO_LONG = "Send long recordings to /v1/audio/transcriptions"


class _TextConfig(TextConfig):
    hidden_size: int


class Gemma4Config(Config):
    text_config: _TextConfig
    vision_config: dict[str, Any] | None = None
    audio_config: dict[str, Any] | None = None
    image_token_id: int | None = None
    video_token_id: int | None = None
    audio_token_id: int | None = None
    boi_token_id: int | None = None
    eoi_token_id: int | None = None
    boa_token_id: int | None = None
    eoa_token_id: int | None = None


class _Vocabulary(Protocol):
    def id(self, token: str) -> int: ...


class Gemma4MultiModalProcessor:
    def __init__(
        self,
        folder: Path,
        config: Gemma4Config,
        tokenizer: _Vocabulary,
        sources: Sources,
        vision: Encoder | None,
        audio: Encoder | None,
        image_tokens: int | None,
        cache_dir: Path,
        budgets: tuple[int, ...] = BUDGETS,
    ) -> None:
        def token(stated: int | None, spelling: str) -> int:
            return tokenizer.id(spelling) if stated is None else stated

        self._image = token(config.image_token_id, "<|image|>")
        self._video = token(config.video_token_id, "<|video|>")
        self._sound = token(config.audio_token_id, "<|audio|>")
        self._around_image = token(config.boi_token_id, "<|image>"), token(config.eoi_token_id, "<image|>")
        self._around_sound = token(config.boa_token_id, "<|audio>"), token(config.eoa_token_id, "<audio|>")
        self.placeholders: Mapping[int, Modality] = {self._image: "image", self._sound: "audio", self._video: "video"}
        self._sources, self._audio = sources, audio
        self._row_bytes = 4 * config.text_config.hidden_size
        self._vision = Vision(vision, budgets) if vision else None
        path = folder / "processor_config.json"
        try:
            processor = json.loads(path.read_bytes()) if path.exists() else {}  # Many fine-tunes leave it out.
            self._stills = Patches.read(processor.get("image_processor", {}), 280)
            self._frames = Patches.read(processor.get("video_processor", {}), 70)
            self._most_frames = int(processor.get("video_processor", {}).get("num_frames", 32))
            if audio:
                self._features = Features(processor, cache_dir)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise StartupError(f"Cannot read {path}: {error}. Download the model again.") from error
        self._budget = image_tokens or self._stills.budget
        self._check_default_budget()

    def _check_default_budget(self) -> None:
        if self._vision and self._budget not in self._vision.budgets:
            raise StartupError(f"image_tokens is {self._budget}, but this model takes {_listed(self._vision.budgets)}.")

    def warm_up(self) -> None:
        if self._vision or self._audio:
            _ = self._sources.fetcher.tls
        if self._vision:
            warm_up_visuals()
            self._vision.warm_up(self._stills)
            self._check_default_budget()
        if self._audio:
            warm_up_sound(self._features.rate)
            # A rising tone over noise. The encoder is also checked on it, so it must not be silence.
            seconds = np.arange(self._features.rate) / self._features.rate
            sound = 0.2 * np.sin(10_000 * seconds**2) + np.random.default_rng(0).normal(0, 0.01, len(seconds))
            self._features.encode(self._audio, sound.astype(np.float32))

    def expand(self, media: Media, options: MediaOptions, room: int, lease: Lease) -> Expansion:
        with blaming(media.where):
            if media.kind == "audio":
                return Expansion(self._hear(media, room, lease))
            return self._see(media, options, room, lease)

    def _see(self, media: Media, options: MediaOptions, room: int, lease: Lease) -> Expansion:
        if self._vision is None:
            raise InvalidRequest(VISION_OFF)
        budget = options.image_tokens if media.image_tokens is None else media.image_tokens
        if budget is not None and budget not in self._vision.budgets:
            raise InvalidRequest(f"the image token budget is {budget}. Use {_listed(self._vision.budgets)}.")
        pace = Pace.of(options, self._most_frames)
        with self._sources.open(media, lease) as file, contextlib.ExitStack() as stack:
            try:
                seen = stack.enter_context(open_visual(file, pace, lease))
            except NoPicture:
                if media.kind != "video" or self._audio is None or options.use_audio_in_video is False:
                    raise
                return Expansion(self._listen(file, room, _TOO_LONG, lease))
            if isinstance(seen, Still):
                budget = budget or self._budget
                show = functools.partial(self._picture, self._stills, budget, self._image)
                return Expansion(look(seen, self._stills.resize(budget), show, room, lease))
            heard = wants_soundtrack(seen, file, options, lease)
            if heard and self._audio is None:
                raise unheard("audio is switched off (Options.audio)")
            budget = budget or self._frames.budget
            show = functools.partial(self._picture, self._frames, budget, self._video)
            pieces = watch(seen, self._frames.resize(budget), show, room, lease)
            if heard:
                pieces += self._listen(file, room - length(pieces), OMIT_SOUNDTRACK, lease)
            return Expansion(pieces, soundtrack=heard)

    def _picture(self, patches: Patches, budget: int, token: int, image: Image.Image) -> Pieces:
        assert self._vision
        key = picture_key(image, budget, patches)
        encode = functools.partial(self._vision.encode, patches, image, budget)
        item = MultiModalItem(key, token, patches.tokens(image), encode, nbytes=picture_bytes(image))
        return [self._around_image[0], item, self._around_image[1]]

    def _hear(self, media: Media, room: int, lease: Lease) -> Pieces:
        if self._audio is None:
            raise InvalidRequest("audio is switched off. Set Options.audio to true.")
        if not isinstance(media.source, np.ndarray):
            with self._sources.open(media, lease) as file:
                return self._listen(file, room, _TOO_LONG, lease)
        if media.source.ndim != 1 or media.source.dtype.kind != "f" or not len(media.source):
            raise InvalidRequest(f"samples must be a flat, non-empty array of floats at {self._features.rate} Hz.")
        check_samples(media.source)
        return self._clips([media.source.astype(np.float32, copy=False)], room, _TOO_LONG, lease)

    def _listen(self, file: IO[bytes], room: int, fix: str, lease: Lease) -> Pieces:
        with open_sound(file, self._features.rate, lease) as sound:
            check_room(int((sound.seconds or 0) * self._features.rate) // self._features.samples_a_token, room, fix)
            return self._clips(sound, room, fix, lease)

    def _clips(self, blocks: Iterable[Samples], room: int, fix: str, lease: Lease) -> Pieces:
        assert self._audio
        pieces: Pieces = []
        for clip in split(blocks, self._features.rate, self._features.longest):
            key = hashlib.sha256(b"audio " + clip.tobytes()).digest()
            encode = functools.partial(self._features.encode, self._audio, clip)
            tokens = self._features.tokens(len(clip))
            # The rows outweigh the samples, and the encoder cannot wait for room.
            item = MultiModalItem(key, self._sound, tokens, encode, nbytes=max(clip.nbytes, tokens * self._row_bytes))
            pieces += [self._around_sound[0], item, self._around_sound[1]]
            check_room(length(pieces), room, fix)
            item.charge(lease)
        return pieces


def _listed(budgets: tuple[int, ...]) -> str:
    return f"{', '.join(map(str, budgets[:-1]))} or {budgets[-1]}"
