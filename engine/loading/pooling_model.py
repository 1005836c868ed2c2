"""From options to an embedding or reranking model that is checked, loaded and warm."""

import logging
from dataclasses import dataclass

from engine.config import Component, Options
from engine.errors import StartupError
from engine.loading.loader import LoadedModel, Loader, as_startup_errors
from engine.loading.plan import Plan
from engine.loading.probes import PoolingProbe
from engine.models.registry import open_pooling_family
from engine.pooling.runner import PoolingRunner
from engine.pooling.tokenizer import PoolingTokenizer
from engine.runtime.session import Session
from engine.status import PoolingInfo, public_name

log = logging.getLogger(__name__)


@dataclass
class PoolingModel(LoadedModel):
    info: PoolingInfo
    tokenizer: PoolingTokenizer
    runner: PoolingRunner


def pooling_models(options: Options) -> dict[Component, str]:
    """The names of those that are wanted."""
    names: dict[Component, str | None] = {"embedding": options.embedding_model, "rerank": options.rerank_model}
    return {component: name for component, name in names.items() if name}


def load_pooling_models(options: Options) -> dict[Component, PoolingModel]:
    return {
        component: load_pooling_model(component, name, options) for component, name in pooling_models(options).items()
    }


def download_pooling_model(component: Component, name: str, options: Options) -> None:
    """Fetch what loading it would need on this machine."""
    with as_startup_errors(name):
        family = open_pooling_family(component, name, options)
        plan = Plan(family)
        PoolingTokenizer(family.files)
        family.pooler(plan.candidates[component][0].target)
        plan.download()


def load_pooling_model(component: Component, name: str, options: Options) -> PoolingModel:
    with as_startup_errors(name), Loader(family := open_pooling_family(component, name, options)) as loader:
        tokenizer = PoolingTokenizer(family.files)
        pooler = family.pooler(loader.plan.candidates[component][0].target)
        probe = PoolingProbe.of(component, tokenizer, pooler)

        def count_dimensions(session: Session) -> int:
            return int(PoolingRunner(session, pooler).run(probe.inputs[:1]).shape[1])

        session, dimensions = loader.choose(component, family.build, lambda _: probe).open(count_dimensions)
        if component == "rerank" and dimensions != 1:
            raise StartupError(f"{name} gives {dimensions} labels, not one score. Choose a reranking model.")
        fingerprint = family.files.contents.fingerprint(family.version(list(family.files.fetched)))
        family.pin()
    info = PoolingInfo(public_name(name), family.architecture, tokenizer.settings.max_tokens, dimensions, fingerprint)
    log.info("Serving %s as the %s model, for texts of up to %d tokens", info.name, component, info.context)
    return PoolingModel(loader.loan, {component: session}, info, tokenizer, PoolingRunner(session, pooler))
