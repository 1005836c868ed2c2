"""Gemma 4's drafter. Random weights are never accepted, so the drafter runs and a script then replaces its tokens."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.client import WORDS
from benchmarks.figures import Figure, interleave, ratios
from benchmarks.plan import BenchmarkError, Plan, Skipped
from benchmarks.servers import engine_config
from benchmarks.standin.drafter import write_drafter
from engine import Delta, Engine, EngineConfig, Options, RawPrompt, Request, Sampling
from engine.loading.chat_model import load_chat_model
from engine.spec_decode.lookup import Lookup
from engine.spec_decode.plan import Outlook
from engine.spec_decode.proposer import Drafter, Stream
from engine.spec_decode.speculator import Speculator
from engine.weights.stamps import key_of

_TARGETS = {0.0: 0.97, 0.5: 1.35, 0.8: 1.85}
"""By acceptance."""
_PLAIN = "no drafts"


class ScriptedDrafter:
    """It takes the real drafter's time. Then it gives the known reply, but for a share of its tokens."""

    def __init__(self, real: Drafter, ids: Sequence[int], prompt: int, acceptance: float) -> None:
        self._real = real
        self._ids = ids
        self._reply = range(prompt, len(ids))
        self._acceptance = acceptance
        self._random = random.Random(0)
        self._script = list(ids)

    def shuffle(self) -> None:
        """Choose anew which tokens it gets wrong."""
        self._script = list(self._ids)
        for position in self._random.sample(self._reply, round((1 - self._acceptance) * len(self._reply))):
            self._script[position] ^= 1

    def draft(self, streams: Sequence[Stream], count: int) -> list[list[int]]:
        self._real.draft(streams, count)
        return [self._script[len(stream.ids) : len(stream.ids) + count] for stream in streams]


def scripted_acceptance(plan: Plan) -> Iterator[Figure | str]:
    """Decode with a random-weight drafter really run and its acceptance scripted, against decode without drafts."""
    if plan.url:
        raise Skipped("It loads the model itself, so it does not run with --url.")
    config = EngineConfig(**engine_config(plan, {"draft_tokens": EngineConfig().draft_tokens}))
    options = Options(plan.model, vision=False, audio=False, precision=plan.precision, cache_dir=plan.cache_dir)
    options = replace(options, config=config, draft_model=str(_standin(plan)))
    model = load_chat_model(options)
    with Engine(model, options, {}) as engine, mock.patch.object(Lookup, "outlook", lambda *_: Outlook(0, 0)):
        if engine.info.kernels == "stock" or engine.info.components["decoder"].device != "cpu":
            raise Skipped("The script needs a reply that drafts do not change, and so our kernels on the CPU.")
        if not model.draft_runner:
            raise BenchmarkError("The drafter was not loaded. The warning above says why.")
        yield f"{plan.model}, {engine.info.kernels} kernels, one stream through the library, with lookups off."
        yield "The drafter has random weights and really runs. ITS ACCEPTANCE IS SCRIPTED, not measured."
        text = " ".join(random.Random(0).choices(WORDS, k=plan.sizes.short_prompt))
        prompt = RawPrompt(tuple(engine.encode(text)[: plan.sizes.short_prompt]))
        request = Request(prompt, Sampling(seed=0, max_tokens=plan.sizes.task_reply, ignore_eos=True))
        given, (reply, _) = engine.tokenize(prompt), _decode(engine, Speculator(), request)

        def trial(speculator: Speculator, drafter: ScriptedDrafter | None) -> dict[str, float]:
            if drafter:
                drafter.shuffle()
            ids, figures = _decode(engine, speculator, request)
            if ids != reply:
                raise BenchmarkError("Drafts changed the reply.")
            return figures

        trials = {_PLAIN: partial(trial, Speculator(), None)}
        for acceptance in _TARGETS:
            drafter = ScriptedDrafter(model.draft_runner, given + reply, len(given), acceptance)
            trials[f"{acceptance:.0%} scripted"] = partial(trial, Speculator(drafter), drafter)
        found = interleave(trials, plan.sizes.rounds)
        stats = engine.stats()

    plain = found.pop(_PLAIN)["decode"]
    yield Figure(f"Decode, {_PLAIN}", "tokens/s", plain)
    for (name, samples), target in zip(found.items(), _TARGETS.values(), strict=True):
        yield Figure(f"Decode, {name}", "tokens/s", samples["decode"])
        yield Figure(f"Tokens a step, {name}", "", samples["tokens a step"])
        yield Figure(f"Time in the drafter, {name}", "%", samples["in the drafter"])
        yield Figure(f"Decode, {name} / {_PLAIN}", "x", ratios(samples["decode"], plain), at_least=target)
    yield Figure(
        "A run of the drafter", "ms", [1e3 * stats.component_seconds["drafter"] / stats.component_runs["drafter"]]
    )


def _decode(engine: Engine, speculator: Speculator, request: Request) -> tuple[list[int], dict[str, float]]:
    """Each contestant has a speculator of its own, which keeps what it has learned."""
    ids, times, before = list[int](), [], engine.stats()
    with mock.patch.object(engine._scheduler, "_proposer", speculator), engine.submit(request) as generation:
        for event in generation:
            if isinstance(event, Delta) and event.tokens:
                ids += [token.id for token in event.tokens]
                times.append(time.perf_counter())
    after, seconds = engine.stats(), times[-1] - times[0]
    return ids, {
        "decode": (len(ids) - 1) / seconds,
        "tokens a step": len(ids) / (after.steps - before.steps),
        "in the drafter": 100 * (after.component_seconds["drafter"] - before.component_seconds["drafter"]) / seconds,
    }


def _standin(plan: Plan) -> Path:
    text = plan.family().files.read_json("config.json").get("text_config", {})
    if text.get("model_type") != "gemma4_text" or "global_head_dim" not in text:
        raise Skipped("It needs Gemma 4.")
    folder = plan.cache_dir / f"drafter-standin-{key_of(text)[:8]}"
    if not folder.exists():
        write_drafter(unfinished := folder.with_suffix(".partial"), text)
        unfinished.rename(folder)
    return folder
