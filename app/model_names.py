"""Which of the served models a name means."""

import difflib

from app.served_model import ServedModel
from engine import InvalidRequest, plain_name

_TYPO_SIMILARITY = 0.8  # Such as tunde for tuned.


class ModelNames:
    def __init__(self, models: list[ServedModel]) -> None:
        """The first is the main model."""
        self._main = models[0]
        self._by_name = {plain_name(model.name): model for model in models}
        self._by_hub_id: dict[str, list[ServedModel]] = {}
        self._spellings: dict[str, ServedModel] = {}
        if len(models) > 1:  # Otherwise every name means the main model.
            self._by_hub_id = _by_hub_id(models)
            self._spellings = {id: sharing[0] for id, sharing in self._by_hub_id.items()} | self._by_name

    def named(self, name: str | None) -> ServedModel | None:
        """By its name, or else by a hub id that means only it."""
        wanted = plain_name(name or "")
        sharing = self._by_hub_id.get(wanted, [])
        return self._by_name.get(wanted) or (sharing[0] if len(sharing) == 1 else None)

    def aliases(self, model: ServedModel) -> list[str]:
        """The hub ids that select it besides its name."""
        return [id for id in model.hub_ids if self.named(id) is model and plain_name(id) not in self._by_name]

    def find(self, name: str | None) -> ServedModel:
        """Any name that is not listed means the main model, unless it looks like a typo of another model's."""
        if model := self.named(name):
            return model
        wanted = plain_name(name or "")
        if sharing := self._by_hub_id.get(wanted):
            names = ", ".join(each.name for each in sharing)
            raise InvalidRequest(f"Several models are adapters on that one. Name one of them: {names}.", "model")
        for close in difflib.get_close_matches(wanted[:256], self._spellings, 1, _TYPO_SIMILARITY):
            if (meant := self._spellings[close]) is not self._main:
                raise InvalidRequest(
                    f"No model has that name. Did you mean {meant.name}? The main model is {self._main.name}.", "model"
                )
        return self._main


def _by_hub_id(models: list[ServedModel]) -> dict[str, list[ServedModel]]:
    """An id means the first model that serves it unchanged, or else all that put an adapter on it."""
    unchanged: dict[str, list[ServedModel]] = {}
    bases: dict[str, list[ServedModel]] = {}
    for model in models:
        for id in model.hub_ids:
            if id == (model.options.adapter or model.options.model):
                unchanged.setdefault(plain_name(id), [model])
            else:
                bases.setdefault(plain_name(id), []).append(model)
    return bases | unchanged
