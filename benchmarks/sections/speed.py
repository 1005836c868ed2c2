"""Prefill and decode speed: beside llama.cpp, at a long context, and beside the published decoder."""

from collections.abc import Iterator, Mapping
from functools import partial

from benchmarks import peers
from benchmarks.bandwidth import Memory
from benchmarks.baseline import logprob_difference, with_baseline
from benchmarks.client import Client, exactly
from benchmarks.figures import Figure, Trial, interleave, ratios, scaled
from benchmarks.plan import BenchmarkError, Plan, Sizes, Skipped
from benchmarks.servers import Started, connect, describe, start

_NO_PEER = "No peer: llama.cpp needs --llama-python and a GGUF file."
_PREFILL_TARGET = 3
_STREAM_TARGETS = ((1, 1.4), (4, 1.9), (8, 3))


def one_request(client: Client, prompt: int, reply: int) -> dict[str, float]:
    timing = client.cold(client.prompt(prompt), reply)
    rates = {"prefill": timing.prefill_rate, "first": timing.first_token}
    return rates | {"decode": timing.decode_rate} if reply > 1 else rates


def prefill_and_decode(client: Client, sizes: Sizes) -> dict[str, float]:
    prefill = one_request(client, sizes.prompt, 1)["prefill"]
    return {"prefill": prefill, "decode": one_request(client, sizes.short_prompt, sizes.reply)["decode"]}


def beside_llama(plan: Plan) -> Iterator[Figure | str]:
    """Time to first token, prefill, and decode with 1, 4 and 8 streams, beside llama.cpp and the bandwidth limit."""
    sizes = plan.sizes
    room = max(sizes.prompt, sizes.short_prompt + sizes.reply) + 1
    with with_baseline(plan) as clients, peers.llama(plan, 8, room) as peer:
        client = clients["ours"]
        yield f"{describe(client)}. {f'Peer: {peer.version}.' if peer else _NO_PEER}"

        reader, bandwidth, speeds = _reader(plan, client), dict[str, list[float]](), dict[str, list[float]]()

        def contest(name: str, key: str, target: float | None, *job: int) -> Iterator[Figure]:
            trials: dict[str, Trial] = {who: partial(request, each, *job) for who, each in clients.items()}
            if peer:
                trials["llama.cpp"] = partial(peer.run, *job)
            if reader:  # In every contest, since a shared machine's bandwidth changes from second to second.
                trials["memory"] = reader
            found = interleave(trials, sizes.rounds, warm_up=True)
            ours = found.pop("ours")
            speeds[name] = ours[key]
            if reader:
                bandwidth[name] = found.pop("memory")["bandwidth"]
            if "first" in ours:
                yield Figure(f"First token, {job[0]}-token prompt", "ms", scaled(ours["first"], 1e3))
            yield Figure(name, "tokens/s", ours[key])
            for rival, theirs in found.items():
                yield Figure(f"{name}: {rival}", "tokens/s", theirs[key])
                bound = None if rival == "baseline" else target
                yield Figure(f"{name}: ours / {rival}", "x", ratios(ours[key], theirs[key]), at_least=bound)

        yield from contest(f"Prefill, {sizes.prompt} tokens", "prefill", _PREFILL_TARGET, sizes.prompt, 1, 1)
        for streams, target in _STREAM_TARGETS:
            name = "Decode" if streams == 1 else f"Decode, {streams} streams"
            yield from contest(name, "decode", target, sizes.short_prompt, sizes.reply, streams)
        if reader:
            yield from _limit(_weight_bytes(client), bandwidth, speeds["Decode"])
        if peer:
            yield Figure("With mapped files: llama.cpp", "GB", [peer.resident_bytes() / 1e9])
        if "baseline" in clients:
            yield logprob_difference(client, clients["baseline"])


def request(client: Client, prompt: int, reply: int, streams: int) -> dict[str, float]:
    if streams == 1:
        return one_request(client, prompt, reply)
    return {"decode": client.together(streams, prompt, reply)}


def _reader(plan: Plan, client: Client) -> Trial | None:
    """Gives the bandwidth of the decoder's memory, in bytes a second. None if that cannot be known."""
    if stated := plan.bandwidth:
        return lambda: {"bandwidth": stated * 1e9}
    if plan.url or client.health()["components"]["decoder"]["device"] != "cpu":
        return None
    memory = Memory(_weight_bytes(client), plan.threads)  # So the CPU's caches hold the same share of both.
    return lambda: {"bandwidth": memory.bandwidth()}


def _limit(weights: int, bandwidth: Mapping[str, list[float]], decode: list[float]) -> Iterator[Figure]:
    """A step reads every weight of the decoder once, so it cannot be faster than memory at its best."""
    readings = [reading for contest in bandwidth.values() for reading in contest]
    limit = max(readings) / weights
    yield Figure("Memory bandwidth", "GB/s", scaled(readings, 1e-9))
    yield Figure(f"Decode: limit for {weights / 1e9:.3g} GB a step", "tokens/s", [limit])
    yield Figure("Decode: ours / limit", "x", scaled(decode, 1 / limit), at_least=0.9)
    yield Figure("Decode: ours / the same round's limit", "x", ratios(scaled(decode, weights), bandwidth["Decode"]))


def _weight_bytes(client: Client) -> int:
    return int(client.metrics()["gemma_component_weight_bytes/decoder"])


def long_context(plan: Plan) -> Iterator[Figure | str]:
    """Decode at an 8k context against decode at a short one."""
    sizes = plan.sizes
    with connect(plan) as client:
        length = min(sizes.long_context, client.context() - 1) - sizes.reply
        messages = client.prompt(length)
        before, prefill = client.metrics()["gemma_cache_bytes"], client.cold(messages, 1).prefill_rate
        yield Figure(f"Prefill, {length} tokens", "tokens/s", [prefill])
        yield Figure(
            "KV cache for each of them", "kB", [(client.metrics()["gemma_cache_bytes"] - before) / length / 1e3]
        )
        # The long prompt is asked again, so that the prefix cache spares each round its prefill.
        trials: dict[str, Trial] = {
            "short": partial(one_request, client, sizes.short_prompt, sizes.reply),
            "long": lambda: {"decode": client.chat(messages, **exactly(sizes.reply)).decode_rate},
        }
        with peers.llama(plan, 1, length + sizes.rounds * sizes.reply) as peer:
            yield f"{describe(client)}. {f'Peer: {peer.version}.' if peer else _NO_PEER}"
            if peer:
                theirs = peer.run(length, 1)["prefill"]
                yield Figure(f"Prefill, {length} tokens: llama.cpp", "tokens/s", [theirs])
                gain = [prefill / theirs]
                yield Figure(f"Prefill, {length} tokens: ours / llama.cpp", "x", gain, at_least=_PREFILL_TARGET)
                trials["peer"] = partial(peer.run, 0, sizes.reply)
            decode = {name: found["decode"] for name, found in interleave(trials, sizes.rounds).items()}
    name = f"Decode after {length} tokens"
    yield Figure(f"Decode after {sizes.short_prompt} tokens", "tokens/s", decode["short"])
    yield Figure(name, "tokens/s", decode["long"])
    yield Figure("Decode: long / short", "x", ratios(decode["long"], decode["short"]), at_least=0.85)
    if "peer" in decode:
        yield Figure(f"{name}: llama.cpp", "tokens/s", decode["peer"])
        yield Figure(f"{name}: ours / llama.cpp", "x", ratios(decode["long"], decode["peer"]), at_least=1.4)


def beside_published(plan: Plan) -> Iterator[Figure | str]:
    """The tuned decoder against the published one: prefill, decode and memory."""
    with start(plan, GEMMA_DECODER="tuned") as tuned:
        if not plan.family().has_published_decoder:
            raise Skipped("Only an ONNX export has a published decoder.")
        with start(plan, GEMMA_DECODER="published") as published:
            servers = {"tuned": tuned, "published": published}
            for name, server in servers.items():
                if server.client.health()["decoder"] != name:
                    raise BenchmarkError(f"Asked for the {name} decoder and got: {describe(server.client)}.")
                yield f"{describe(server.client)}."
            trials = {name: partial(prefill_and_decode, server.client, plan.sizes) for name, server in servers.items()}
            found = interleave(trials, plan.sizes.slow_rounds)
            for key, title, target in (
                ("prefill", f"Prefill, {plan.sizes.prompt} tokens", 3),
                ("decode", "Decode", 1.7),
            ):
                for name in servers:
                    yield Figure(f"{title}: {name}", "tokens/s", found[name][key])
                gain = ratios(found["tuned"][key], found["published"][key])
                yield Figure(f"{title}: tuned / published", "x", gain, at_least=target)
            for name, server in servers.items():
                yield from memory(name, server, None)


def memory(name: str, server: Started, bound: float | None) -> Iterator[Figure]:
    yield Figure(f"Private memory: {name}", "GB", [server.private_bytes() / 1e9], at_most=bound)
    yield Figure(f"With mapped files: {name}", "GB", [server.process.memory_info().rss / 1e9])
