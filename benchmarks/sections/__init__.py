"""The benchmark's sections. Each takes the plan and yields figures, and sentences that say what was measured."""

from collections.abc import Callable, Iterator, Mapping

from benchmarks.figures import Figure
from benchmarks.plan import Plan
from benchmarks.sections import (
    drafter,
    fixed,
    flood,
    kernels,
    llama,
    load,
    media,
    overhead,
    reads,
    scaling,
    search,
    several,
    sharing,
    small,
    soak,
    speed,
    startup,
    voice,
)

Section = Callable[[Plan], Iterator[Figure | str]]

SECTIONS: Mapping[str, Section] = {
    "speed": speed.beside_llama,
    "context": speed.long_context,
    "published": speed.beside_published,
    "overhead": overhead.outside_the_runtime,
    "bytes": reads.step_bytes,
    "fixed": fixed.fixed_cost,
    "kernels": kernels.profile,
    "variants": kernels.variants,
    "scaling": scaling.scaling,
    "mixed": load.mixed,
    "burst": load.burst,
    "system": sharing.system_prompt,
    "followup": sharing.follow_up,
    "pause": sharing.pause,
    "startup": startup.start_up,
    "models": several.several_models,
    "speculation": small.speculation,
    "drafter": drafter.scripted_acceptance,
    "genai": small.beside_genai,
    "llama-text": llama.text,
    "llama-photo": llama.picture,
    "media": media.latency,
    "photo": media.photo_beside_rival,
    "encoders": media.encoders_beside_rival,
    "voice": voice.latency,
    "toggles": media.toggles,
    "flood": flood.flood,
    "embeddings": search.embeddings,
    "bulk": search.bulk,
    "soak": soak.soak,
}
