"""Measurements that need real weights, taken on a small model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import peers
from benchmarks.client import Client, exactly, said
from benchmarks.figures import Figure, Trial, interleave, ratios
from benchmarks.plan import Plan, Skipped
from benchmarks.sections.speed import prefill_and_decode
from benchmarks.servers import describe, start
from engine import EngineConfig

_CODE = """def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            name, price, count = line.strip().split(",")
            orders.append({"name": name, "price": float(price), "count": int(count)})
    return orders


def total_cost(orders, tax_rate):
    total = 0
    for order in orders:
        total += order["price"] * order["count"]
    return round(total * (1 + tax_rate), 2)
"""
_NOTICE = (
    "The ferry to the north island leaves the old harbour at seven in the morning and returns at five. In winter it "
    "sails only on weekdays, and not at all when the wind is above thirty knots. Bicycles travel free, but they must "
    "be tied to the rail on the lower deck. Tickets are sold in the blue hut beside the fish market, which opens half "
    "an hour before each crossing. Passengers who miss the last boat can sleep in the lighthouse for a small fee."
)
_LOG = """INFO the nightly backup of the orders database began
ERROR the payment service did not answer within thirty seconds
INFO the search index was rebuilt from the latest snapshot
ERROR the disk that holds the uploaded pictures is almost full
ERROR the mail server refused the password of the billing account
INFO the weekly report was sent to the sales team
ERROR the certificate of the internal gateway expires in two days
"""
_COPYING_TASKS: Mapping[str, str] = {
    "Edit": f"```python\n{_CODE}```\n\nRename the variable `total` to `amount` and give the whole code again.",
    "Quote": f"Repeat this text word for word:\n\n{_NOTICE}",
    "Extract": f"Here is a log:\n\n{_LOG}\nList the lines that start with ERROR, exactly as they are written.",
}
_FREE_TASK = "Write a story about a lighthouse keeper who finds a map."


def speculation(plan: Plan) -> Iterator[Figure | str]:
    """Decode with drafts against decode without, on tasks that copy from the prompt and on one that does not."""
    plan = replace(plan, model=plan.small_model)
    drafts = plan.config.get("draft_tokens") or EngineConfig().draft_tokens
    with start(plan) as plain, start(plan, {"draft_tokens": drafts}) as drafting:
        yield f"{describe(drafting.client)}, up to {drafts} draft tokens."
        clients = {"plain": plain.client, "drafts": drafting.client}
        greedy = {"temperature": 0, "max_tokens": plan.sizes.task_reply}
        for name, task in _COPYING_TASKS.items():
            yield from _compare(plan, clients, name, task, greedy, 1.5)
        # Sampled, because a small model that is greedy falls into loops, which drafts do speed up.
        sampled = {"temperature": 1, "seed": 0, **exactly(plan.sizes.task_reply)}
        yield from _compare(plan, clients, "Story", _FREE_TASK, sampled, 0.97)


def _compare(
    plan: Plan, clients: Mapping[str, Client], name: str, task: str, fields: Mapping[str, Any], target: float
) -> Iterator[Figure]:
    texts = set()

    def trial(client: Client) -> dict[str, float]:
        before, timing = client.metrics(), client.chat([said(task)], **fields)
        accepted = client.metrics()["gemma_accepted_draft_tokens_total"] - before["gemma_accepted_draft_tokens_total"]
        texts.add(timing.text)
        return {"decode": timing.decode_rate, "drafted": 100 * accepted / timing.marks[-1][1]}

    found = interleave(
        {key: partial(trial, client) for key, client in clients.items()}, plan.sizes.rounds, warm_up=True
    )
    plain, drafts = found["plain"]["decode"], found["drafts"]["decode"]
    yield Figure(f"{name}: plain", "tokens/s", plain)
    yield Figure(f"{name}: with drafts", "tokens/s", drafts)
    yield Figure(f"{name}: tokens that came from drafts", "%", found["drafts"]["drafted"])
    yield Figure(f"{name}: drafts / plain", "x", ratios(drafts, plain), at_least=target)
    if fields["temperature"] == 0:
        yield Figure(f"{name}: different replies", "", [len(texts)], at_most=1)


def beside_genai(plan: Plan) -> Iterator[Figure | str]:
    """The small model beside onnxruntime-genai's own loop, at the precision of that folder."""
    if not (folder := plan.genai_folder):
        raise Skipped("It needs --genai-folder: the small model, exported by onnxruntime-genai's builder.")
    sizes, quantized = plan.sizes, any(b"MatMulNBits" in path.read_bytes() for path in folder.glob("*.onnx"))
    plan = replace(plan, model=plan.small_model, precision="q4" if quantized else "fp32")
    with start(plan) as server, peers.genai(folder, plan.threads) as peer:
        yield f"{describe(server.client)}. Peer: {peer.version}, {'int4' if quantized else 'fp32'}."

        def theirs() -> dict[str, float]:
            prefill = peer.run(sizes.prompt, 1)["prefill"]
            return {"prefill": prefill, "decode": peer.run(sizes.short_prompt, sizes.reply)["decode"]}

        trials: dict[str, Trial] = {"ours": partial(prefill_and_decode, server.client, sizes), "peer": theirs}
        found = interleave(trials, sizes.rounds, warm_up=True)
    for key, name in (("prefill", f"Prefill, {sizes.prompt} tokens"), ("decode", "Decode")):
        yield Figure(name, "tokens/s", found["ours"][key])
        yield Figure(f"{name}: genai", "tokens/s", found["peer"][key])
        yield Figure(
            f"{name}: ours / genai",
            "x",
            ratios(found["ours"][key], found["peer"][key]),
            at_least=1.1 if quantized and key == "decode" else None,
        )
