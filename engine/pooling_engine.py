"""The embedding and reranking models. Every method may be called from any thread."""

import logging
import time
from collections.abc import Iterable, Mapping

from engine.config import Component, Options
from engine.errors import DeviceLost, InvalidRequest
from engine.loading.loader import LoadedModel
from engine.loading.pooling_model import PoolingModel
from engine.models.bert.family import EXAMPLES
from engine.pooling.service import Embeddings, PoolingService, Ranking
from engine.pooling.tokenizer import PoolingTokenizer

log = logging.getLogger(__name__)


class PoolingEngine:
    """An Engine is one too. The server has one by itself, which stays while chat models come and go."""

    def __init__(self, options: Options, models: Mapping[Component, PoolingModel]) -> None:
        self.options = options
        self.pooling_info = {name: each.info for name, each in models.items()}
        self.pooling_placements = {name: each.placements[name] for name, each in models.items()}
        self.device_lost = False
        self._loaded = [LoadedModel(each.loan, each.sessions) for each in models.values()]
        self._pooling = {
            name: PoolingService(each.runner, each.tokenizer, each.info, options, self._on_lost)
            for name, each in models.items()
        }

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool | None = None,
    ) -> Embeddings:
        """A vector for each of any number of texts. One that is too long is refused, or with `truncate` cut.

        None leaves that to `Options.embedding_truncate`.
        """
        service = self._service("embedding")
        return service.run(service.embedding(texts, prompt_name, dimensions, truncate))

    async def aembed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool | None = None,
    ) -> Embeddings:
        """`embed`, off the event loop. Cancelling the call drops what is left."""
        service = self._service("embedding")
        return await service.arun(service.embedding(texts, prompt_name, dimensions, truncate))

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False, max_tokens_per_doc: int | None = None
    ) -> Ranking:
        """The documents by their relevance. A pair that is too long is refused, or with `truncate` cut."""
        service = self._service("rerank")
        return service.run(service.reranking(query, documents, truncate, max_tokens_per_doc))

    async def arerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False, max_tokens_per_doc: int | None = None
    ) -> Ranking:
        """`rerank`, off the event loop. Cancelling the call drops what is left."""
        service = self._service("rerank")
        return await service.arun(service.reranking(query, documents, truncate, max_tokens_per_doc))

    def pooling_tokenizer(self, component: Component) -> PoolingTokenizer:
        """The tokenizer of the `embedding` or `rerank` model, for its `tokenize` and `detokenize`."""
        return self._service(component).tokenizer

    def component_use(self) -> dict[Component, tuple[float, int]]:
        """Each one's seconds inside ONNX Runtime, and its runs."""
        return {name: (each.seconds, each.runs) for model in self._loaded for name, each in model.sessions.items()}

    def drain(self) -> None:
        """Refuse new requests. It returns at once."""
        for service in self._pooling.values():
            service.intake.closed = True

    def close(self) -> None:
        self.drain()
        self._stop_pooling(time.monotonic() + self.options.config.shutdown_seconds)
        for model in self._loaded:
            model.close()

    def _stop_pooling(self, deadline: float) -> None:
        for service in self._pooling.values():
            service.intake.wait_until_empty(max(0, deadline - time.monotonic()))
            service.close()

    def _on_lost(self, error: DeviceLost) -> None:
        log.error("Restart the server: %s", error)
        self.device_lost = True

    def _service(self, component: Component) -> PoolingService:
        if component not in self._pooling:
            raise InvalidRequest(
                f"No {component} model is loaded. Set Options.{component}_model, for example to "
                f"{EXAMPLES[component]}, and start again."
            )
        return self._pooling[component]
