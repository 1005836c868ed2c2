"""What to load: the model's family, and where and in what precision each of its components runs."""

import logging

from engine.config import Component, Options
from engine.errors import GenerationFailed, StartupError
from engine.loading import placement
from engine.models.registry import open_family
from engine.runtime import host
from engine.runtime.graph import Target
from engine.runtime.session import share_threads

log = logging.getLogger(__name__)


class Plan:
    """Making one downloads the files, and loads nothing."""

    def __init__(self, options: Options) -> None:
        self.family = family = open_family(options)
        if options.decoder == "published" and not family.has_published_decoder:
            raise StartupError(f"{options.model} has no published decoder. Unset Options.decoder.")
        self.threads = host.threads(asked := options.config.threads)
        if asked and asked > self.threads:
            log.warning("threads is %d, but only %d can run at once here, so that many are used.", asked, self.threads)
        share_threads(self.threads)
        devices, self.gpu = placement.place(family)
        self.targets = {component: placement.target(family, component, device) for component, device in devices.items()}
        if devices.get("embed_tokens") == "cpu" and not options.config.embed:  # From the same files as the decoder.
            self.targets["embed_tokens"] = Target("cpu", family.precision("embed_tokens", devices["decoder"]))
        for component, target in self.targets.items():
            family.sources(component, target.precision)
        self.notes: list[str] = []

    def note(self, *notes: str) -> None:
        """Anything but a first choice is a warning."""
        self.notes += notes
        for note in notes:
            log.log(logging.INFO if notes[0].startswith("Chose") else logging.WARNING, "%s", note)

    def retreat(self, components: list[Component], error: GenerationFailed) -> list[Component]:
        """Move those of the components that are on the GPU to the CPU, or raise the error if none may move."""
        moving = [name for name in components if self.targets[name].device == "gpu"]
        if not moving or self.family.options.require_gpu:
            raise error
        self.note(f"Moved {' and '.join(moving)} to the CPU: {error}")
        self.targets |= {name: placement.target(self.family, name, "cpu") for name in moving}
        return moving
