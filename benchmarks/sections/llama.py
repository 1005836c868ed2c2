"""Server against server: ours and llama-server, on the same real weights at the same bits, both over HTTP."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf

from benchmarks.client import Client, Messages, said
from benchmarks.divergence import mean_divergence, positions
from benchmarks.figures import Figure, Samples, interleave, ratios, scaled
from benchmarks.peers.llama_server import gguf_file, llama_server
from benchmarks.plan import BenchmarkError, Plan
from benchmarks.precision import PHOTOS, QUESTIONS
from benchmarks.sections.load import mixed_load, mixed_pace
from benchmarks.sections.media import media_chat, photo
from benchmarks.sections.speed import request
from benchmarks.servers import describe, start
from engine import Precision
from tests.support.paths import SMOLVLM

_PEER = "llama-server"
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # llama-server's defaults.
_PRECISIONS: Mapping[str, Precision] = {"Q8_0": "quantized", "Q4_0": "q4", "F16": "fp16", "F32": "fp32"}
_TILE_PIXELS, _TILE_TOKENS = 512, 64


def text(plan: Plan) -> Iterator[Figure | str]:
    """The small model beside llama-server: prefill, decode, 8 streams, mixed load, and KL from float32."""
    sizes, model = plan.sizes, gguf_file(plan, plan.small_model)
    plan = replace(plan, model=plan.small_model, precision=_precision(model))
    with _both(plan, model) as (description, clients):
        yield description

        def contest(*job: int) -> dict[str, Samples]:
            trials = {name: partial(request, client, *job) for name, client in clients.items()}
            return interleave(trials, sizes.rounds, warm_up=True)

        found = contest(sizes.prompt, 1, 1)
        yield from _first_tokens(f"First token, {sizes.prompt}-token prompt", found)
        yield from _rates(f"Prefill, {sizes.prompt} tokens", found, "prefill", 3.5)
        found = contest(sizes.short_prompt, sizes.reply, 1)
        yield from _first_tokens(f"First token, {sizes.short_prompt}-token prompt", found)
        yield from _rates("Decode", found, "decode", 1.3)
        yield from _rates("Decode, 8 streams", contest(sizes.short_prompt, sizes.reply, 8), "decode", 3)

        pace = max(mixed_pace(client, sizes) for client in clients.values())
        yield f"Mixed load is {sizes.mixed_requests} prompts, {pace:.2g} s apart on average."
        for figures in zip(*(mixed_load(client, sizes, pace) for client in clients.values()), strict=True):
            for name, figure in zip(clients, figures, strict=True):
                yield replace(figure, name=f"Mixed load. {figure.name}: {name}")
        yield from _divergences(plan, clients, [[said(question)] for question in QUESTIONS], sizes.reply // 2)


def picture(plan: Plan) -> Iterator[Figure | str]:
    """SmolVLM beside llama-server, on the same tiles: the first token for a 1080p photo, and KL from float32."""
    model, projector = gguf_file(plan, SMOLVLM), gguf_file(plan, SMOLVLM, "mmproj-")
    # llama-server takes its grid from the projector's file. This budget holds that grid and no finer one.
    side = _metadata(projector, "clip.vision.preproc_image_size") // _TILE_PIXELS
    config = {**plan.config, "image_tokens": (side * side + 1) * _TILE_TOKENS}
    plan = replace(plan, model=SMOLVLM, precision=_precision(model), config=config)

    def trial(client: Client) -> dict[str, float]:
        timing = client.cold(media_chat("image", "image/jpeg", photo()), 1)
        return {"first": timing.first_token, "tokens": timing.prompt_tokens}

    with _both(plan, model, projector) as (description, clients):
        yield description
        # This comes first because it also warms both up.
        question = media_chat("image", "image/jpeg", min(PHOTOS.glob("*.jpg")).read_bytes(), "Describe it in detail.")
        yield from _divergences(plan, clients, [question], plan.sizes.reply)
        found = interleave({name: partial(trial, client) for name, client in clients.items()}, plan.sizes.slow_rounds)
    yield from (Figure(f"Prompt: {name}", "tokens", found[name]["tokens"]) for name in found)
    if abs(found["ours"]["tokens"][0] - found[_PEER]["tokens"][0]) >= _TILE_TOKENS:
        raise BenchmarkError("The servers cut the photo into different numbers of tiles.")
    yield from _first_tokens("First token, 1080p photo", found)
    gain = ratios(found[_PEER]["first"], found["ours"]["first"])
    yield Figure(f"First token, 1080p photo: {_PEER} / ours", "x", gain, at_least=4)


@contextlib.contextmanager
def _both(plan: Plan, model: Path, projector: Path | None = None) -> Iterator[tuple[str, dict[str, Client]]]:
    with start(plan, GEMMA_ENABLE_VISION=bool(projector)) as ours, llama_server(plan, model, projector) as theirs:
        clients = {"ours": ours.client, _PEER: theirs}
        for client in clients.values():
            client.defaults |= _SAMPLING
        yield f"{describe(ours.client)}. Peer: {theirs.version()}.", clients


def _divergences(
    plan: Plan, clients: Mapping[str, Client], questions: Sequence[Messages], tokens: int
) -> Iterator[Figure]:
    with start(replace(plan, precision="fp32"), GEMMA_ENABLE_VISION=plan.model == SMOLVLM) as exact:
        places = [place for question in questions for place in positions(exact.client, question, tokens)]
    for name, client in clients.items():
        yield Figure(f"KL from float32 at {len(places)} positions: {name}", "", [mean_divergence(client, places)])


def _first_tokens(title: str, found: Mapping[str, Samples]) -> Iterator[Figure]:
    return (Figure(f"{title}: {name}", "ms", scaled(samples["first"], 1e3)) for name, samples in found.items())


def _rates(title: str, found: Mapping[str, Samples], key: str, target: float) -> Iterator[Figure]:
    yield from (Figure(f"{title}: {name}", "tokens/s", samples[key]) for name, samples in found.items())
    yield Figure(f"{title}: ours / {_PEER}", "x", ratios(found["ours"][key], found[_PEER][key]), at_least=target)


def _precision(model: Path) -> Precision:
    """Ours, for the bits of a GGUF file."""
    kind = gguf.LlamaFileType(_metadata(model, "general.file_type")).name.partition("_")[2]
    if kind not in _PRECISIONS:
        raise BenchmarkError(f"{model} is {kind}, which we have no match for. Use {', '.join(_PRECISIONS)}.")
    return _PRECISIONS[kind]


def _metadata(path: Path, key: str) -> int:
    return int(gguf.GGUFReader(path).fields[key].contents())
