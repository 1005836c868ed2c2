"""Which model gives way, with engines that hold nothing."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from app import manager
from engine import EngineConfig, Footprint, GenerationFailed, InvalidRequest, Memo, Options, Overloaded, StartupError


class Empty:
    def __init__(self, options, footprint):
        self.options, self.footprint, self.closed = options, footprint, False
        self.info = SimpleNamespace(name=options.served_name, fingerprint="")

    def close(self):
        self.closed = True

    def drain(self):
        pass


@pytest.fixture
def scenario(monkeypatch):
    """Runs a coroutine on a manager of the models main, a and b, of 1 GB each."""

    def run(play, on_gpu=False, available=10**12, names="ab", listed=None, **config):
        footprint = Footprint(10**9, on_gpu)
        monkeypatch.setattr(manager.Engine, "load", lambda options, _: Empty(options, footprint))
        monkeypatch.setattr(manager, "estimate_footprint", lambda *_: footprint)
        monkeypatch.setattr(manager, "host_memory", lambda: SimpleNamespace(total=10**12, available=available))
        config = EngineConfig(models=listed or {name: {"model": f"owner/{name}"} for name in names}, **config)
        main = Empty(Options("owner/main", served_name="main", config=config), footprint)
        pooling = SimpleNamespace(pooling_info={}, drain=lambda: None)
        observer = SimpleNamespace(loaded=lambda _: None, closing=lambda _: None)

        async def managed():
            async with asyncio.timeout(30):
                await play(manager.ModelManager(main, pooling, observer, Memo()))

        asyncio.run(managed())

    return run


def loaded(models):
    return [model.name for model in models.all if model.engine]


async def once(models, name):
    with models.use(models.names.find(name)) as engine:
        return await engine


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


@pytest.mark.parametrize("short", [{"on_gpu": True}, {"models_memory_gb": 1.5}, {"available": 10**8}], ids=str)
def test_a_gpu_or_a_short_memory_holds_one_at_a_time(scenario, short):
    async def play(models):
        first = await once(models, "a")
        await once(models, "b")
        assert loaded(models) == ["b"] and first.closed

    scenario(play, **short)


def test_only_as_many_go_as_the_free_memory_calls_for(scenario, monkeypatch):
    async def play(models):
        await once(models, "a")
        await once(models, "main")
        free = SimpleNamespace(available=0.5e9)
        monkeypatch.setattr(manager, "host_memory", lambda: free)
        monkeypatch.setattr(Empty, "close", lambda _: setattr(free, "available", free.available + 1e9))
        await once(models, "b")
        assert loaded(models) == ["main", "b"]

    scenario(play)


def test_a_panic_fails_its_load_and_names_no_folder(scenario, monkeypatch):
    def load(*_):
        raise errors.pop()

    async def play(models):
        monkeypatch.setattr(manager.Engine, "load", load)
        with pytest.raises(GenerationFailed, match="log has the cause"):
            await once(models, "a")
        with pytest.raises(
            GenerationFailed, match=r"loaded\. config\.json of owner/a is bad\. See https://a\.test/b/c$"
        ):
            await once(models, "a")

    errors = [
        StartupError("/srv/hub/snapshots/1/config.json of owner/a is bad. See https://a.test/b/c"),
        BaseException(),
    ]
    monkeypatch.setattr(manager, "RETRY_SECONDS", 0)
    scenario(play)


def test_a_folder_stays_a_folder_when_it_is_gone(clean_folder):
    (clean_folder / "out" / "merged").mkdir(parents=True)
    options = manager.ServedModel(Options("out/merged", adapter="owner/lora"), 1, listed=False).options
    assert (options.model, options.adapter) == (str(clean_folder / "out" / "merged"), "owner/lora")


def test_a_busy_model_finishes_first_and_cannot_keep_another_out_forever(scenario):
    async def play(models):
        with models.use(models.main) as running:
            other = asyncio.create_task(once(models, "a"))
            await until(lambda: models.main.state is manager.State.LEAVING)
            later = asyncio.create_task(once(models, "main"))
            await asyncio.sleep(0.02)
            assert not (other.done() or later.done() or (await running).closed)
        assert (await later) is not running.result() and other.done()

    scenario(play, on_gpu=True)


def test_a_busy_model_stays_if_the_one_that_wanted_its_room_is_left(scenario):
    async def play(models):
        with models.use(models.main) as running:
            other = asyncio.create_task(once(models, "a"))
            await until(lambda: models.main.state is manager.State.LEAVING)
            other.cancel()
            assert await once(models, "main") is running.result() and loaded(models) == ["main"]

    scenario(play, on_gpu=True)


def test_a_live_session_keeps_its_model_open_to_others(scenario, monkeypatch):
    async def play(models):
        with models.use(models.main, lasting=True) as session:
            with pytest.raises(Overloaded, match="main has a realtime session"):
                await once(models, "a")
            assert await once(models, "main") is session.result()

    monkeypatch.setattr(manager, "SESSION_SECONDS", -1)
    scenario(play, on_gpu=True)


@pytest.mark.parametrize(("config", "left"), [({}, ["main", "b"]), ({"idle_unload_seconds": 0.01}, ["b"])])
def test_idle_models_unload_and_the_main_one_only_if_asked(scenario, monkeypatch, config, left):
    async def play(models):
        with models.use(models.names.find("b")) as engine:
            await engine
            await once(models, "a")
            await until(lambda: loaded(models) == left)
            await asyncio.sleep(0.05)
            assert loaded(models) == left

    monkeypatch.setattr(manager, "IDLE_SECONDS", 0.01)
    scenario(play, **config)


def test_those_who_wait_are_counted_and_are_refused_at_shutdown(scenario):
    async def play(models):
        with contextlib.ExitStack() as stack:
            waiting = stack.enter_context(models.use(models.names.find("a")))
            with pytest.raises(Overloaded, match="already wait"):
                await once(models, "a")
            models.drain()
            with pytest.raises(Overloaded, match="shutting down"):
                await waiting

    scenario(play, max_running=1, max_waiting=0)


def test_a_listed_name_may_not_be_the_main_models(scenario):
    with pytest.raises(StartupError, match="'Main', which is already another model"):
        scenario(None, names=["Main"])


def test_a_hub_id_selects_the_first_model_that_serves_it_unchanged(scenario):
    async def play(models):
        ids = ["Owner/Small:latest", "owner/main", "owner/lora", "owner/only-base", "owner/taken", "/a/folder"]
        assert [models.names.find(id).name for id in ids] == ["small", "main", "tuned", "alone", "owner/taken", "main"]
        assert models.names.aliases(models.names.find("small")) == ["owner/small"] and not models.names.aliases(
            models.names.find("hidden")
        )
        with pytest.raises(InvalidRequest, match="Name one of them: x, y"):
            models.names.find("owner/shared")
        with pytest.raises(InvalidRequest, match="Did you mean small"):
            models.names.find("owner/smal")

    listed = {
        "tuned": {"model": "owner/small", "adapter": "owner/lora"},
        "small": {"model": "owner/small"},
        "small-q4": {"model": "owner/small", "precision": "q4"},
        "again": {"model": "owner/main"},
        "alone": {"model": "owner/only-base", "adapter": "/an/adapter"},
        "x": {"model": "owner/shared", "adapter": "/an/x"},
        "y": {"model": "owner/shared", "adapter": "/a/y"},
        "hidden": {"model": "owner/taken"},
        "owner/taken": {"model": "/a/folder"},
    }
    scenario(play, listed=listed)
