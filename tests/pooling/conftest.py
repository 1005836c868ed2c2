import numpy as np
import pytest

from engine import EngineConfig, Options
from engine.loading.pooling_model import load_pooling_model
from engine.pooling.service import PoolingService
from tests.pooling.cases import RECORDED


@pytest.fixture(scope="session")
def expected():
    """What sentence-transformers gave."""
    return dict(np.load(RECORDED / "expected.npz"))


@pytest.fixture
def open_model(cache_dir):
    """A pooling model with no chat model beside it."""
    services = []

    def open_model(component, model, precision="auto", options=None, **config):
        model = RECORDED / model if (RECORDED / model).is_dir() else model
        config = EngineConfig(precision={component: precision}, **config)
        given = {"cache_dir": cache_dir, f"{component}_model": str(model)} | (options or {})
        options = Options(config=config, **given)
        loaded = load_pooling_model(component, str(model), options)
        services.append(service := PoolingService(loaded.runner, loaded.tokenizer, loaded.info, options, print))
        service.model, service.placement = loaded, loaded.placements[component]
        service.embed = lambda texts, prompt=None: service.run(service.embedding(texts, prompt, None, True)).vectors
        service.rerank = lambda query, documents: service.run(service.reranking(query, documents, True, None)).results
        return service

    yield open_model
    for service in services:
        service.close()
        service.model.close()
