"""Gemma 4's patches and features against transformers' own, and the encoder calls against graphs with quirks."""

import json
import warnings

import numpy as np
import pytest
from PIL import Image

from engine import GenerationFailed, InvalidRequest, Media, MediaOptions, StartupError
from engine.media.lease import Lease
from engine.media.sources import Sources
from engine.models.gemma4.multimodal import Gemma4Config, Gemma4MultiModalProcessor
from engine.text.prompt import MultiModalItem
from tests.media.makers import noise, saved, tones, wav
from tests.support.paths import CACHE, POCKET

pytestmark = pytest.mark.slow
BUDGETS = [70, 140, 280, 560, 1120]
SIZES = [(1, 1), (7, 5), (48, 48), (640, 480), (333, 777), (912, 672), (1920, 1080), (3000, 2), (3, 5000), (4000, 37)]


class Graph:
    """Gives each token the mean of its inputs, and keeps its feeds."""

    def __init__(self, quirk=None):
        self.quirk, self.feeds = quirk, []

    def run(self, feed):
        self.feeds.append(feed)
        if "input_features" in feed:
            return feed["input_features"][0][feed["input_features_mask"][0]][::4]
        pixels, real = feed["pixel_values"][0], feed["pixel_position_ids"][0, :, 0] >= 0
        if (self.quirk == "fixed" and len(pixels) != 2520) or (self.quirk == "least" and len(pixels) < 2520):
            raise GenerationFailed("wrong shape")
        rows = pixels[real].reshape(-1, 9, 768).mean(axis=1)
        return rows * {"scaled": len(pixels) / 2520, "nan": np.nan if real.all() else 1}.get(self.quirk, 1)


def multimodal(graph, folder=POCKET / "model", image_tokens=None):
    config = json.loads((POCKET / "model" / "config.json").read_text())
    return Gemma4MultiModalProcessor(
        folder, Gemma4Config.read(config), None, Sources(None, False), graph, graph, image_tokens, CACHE
    )


def items(multimodal, kind, source, room=10_000, **options):
    pieces = multimodal.expand(Media(kind, source), MediaOptions(**options), room, Lease()).pieces
    return [piece for piece in pieces if isinstance(piece, MultiModalItem)]


@pytest.fixture(scope="module")
def processors():
    from transformers.models.gemma4.feature_extraction_gemma4 import Gemma4AudioFeatureExtractor
    from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

    with warnings.catch_warnings(action="ignore"):
        return Gemma4ImageProcessorPil(), Gemma4AudioFeatureExtractor()


@pytest.mark.parametrize("budget", BUDGETS)
def test_patches_equal_transformers(processors, budget):
    graph = Graph()
    ours = multimodal(graph)
    for size in SIZES:
        image = Image.fromarray(noise(*size))
        expected = processors[0]([image], max_soft_tokens=budget, return_tensors="np")
        (item,) = items(ours, "image", saved(image, "BMP"), image_tokens=budget)
        assert item.length == len(item.encode()) == expected["num_soft_tokens_per_image"][0], size
        feed = graph.feeds.pop()
        assert np.array_equal(feed["pixel_values"][:, : budget * 9], expected["pixel_values"]), size
        assert np.array_equal(feed["pixel_position_ids"][:, : budget * 9], expected["image_position_ids"]), size


def test_audio_features_equal_transformers(processors):
    graph, rng = Graph(), np.random.default_rng(0)
    ours = multimodal(graph)
    for length in [161, 320, 321, *range(15_990, 16_700, 13), 16_160, 68_800, 479_999, 480_000]:
        sound = rng.uniform(-0.5, 0.5, length).astype(np.float32)
        expected = processors[1]([sound], return_tensors="np")
        (item,) = items(ours, "audio", sound)
        assert item.length == len(item.encode()) == expected["input_features_mask"][0, ::4].sum()
        feed = graph.feeds.pop()
        assert np.array_equal(feed["input_features_mask"], expected["input_features_mask"])
        np.testing.assert_allclose(feed["input_features"], expected["input_features"], atol=1e-6, rtol=0)


def test_a_config_as_transformers_saves_it_changes_nothing(processors, tmp_path):
    full = {"image_processor": processors[0].to_dict(), "feature_extractor": processors[1].to_dict()}
    (tmp_path / "processor_config.json").write_text(json.dumps(full, default=lambda value: value.tolist()))
    for kind, source in (("image", saved(noise(60, 40))), ("audio", tones(300))):
        (a,), (b,) = items(multimodal(Graph(), tmp_path), kind, source), items(multimodal(Graph()), kind, source)
        assert np.array_equal(a.encode(), b.encode())


@pytest.mark.parametrize(
    ("text", "why"), [("{", "Cannot read"), ('{"feature_extractor": {"preemphasis": 0.97}}', "preemphasis")]
)
def test_a_config_that_cannot_be_followed_stops_the_start(tmp_path, text, why):
    (tmp_path / "processor_config.json").write_text(text)
    with pytest.raises(StartupError, match=why):
        multimodal(Graph(), tmp_path)


@pytest.mark.parametrize(
    ("quirk", "patches"), [(None, 576), ("fixed", 2520), ("least", 2520), ("scaled", 2520), ("nan", 2520)]
)
def test_padding_is_left_out_only_where_the_graph_does_not_mind(quirk, patches):
    graph = Graph(quirk)
    ours = multimodal(graph)
    ours.warm_up()
    (item,) = items(ours, "image", saved(noise(64, 64)), image_tokens=70)
    assert len(item.encode()) == 64
    assert graph.feeds[-1]["pixel_values"].shape == (1, patches, 768)


def test_a_graph_of_fixed_length_refuses_the_budgets_above_it():
    ours = multimodal(Graph("fixed"))
    ours.warm_up()
    with pytest.raises(InvalidRequest, match="70, 140 or 280"):
        items(ours, "image", saved(noise(8, 8)), image_tokens=560)
    with pytest.raises(StartupError, match="70, 140 or 280"):
        multimodal(Graph("fixed"), image_tokens=560).warm_up()


def test_the_servers_budget_is_the_default():
    assert items(multimodal(Graph(), image_tokens=140), "image", saved(noise(8, 8)))[0].length == 121
    with pytest.raises(StartupError, match="70, 140, 280, 560 or 1120"):
        multimodal(Graph(), image_tokens=100)


def test_keys_follow_content_and_budget():
    ours, scene = multimodal(Graph()), noise(30, 20)
    key = items(ours, "image", saved(scene))[0].key
    assert key == items(ours, "image", saved(scene, "BMP"))[0].key
    assert key != items(ours, "image", saved(noise(30, 20, seed=1)))[0].key
    assert key != items(ours, "image", saved(scene), image_tokens=70)[0].key


@pytest.mark.parametrize("length", [1, 160])
def test_a_sound_shorter_than_a_frame_is_one_token(length):
    (item,) = items(multimodal(Graph()), "audio", np.full(length, 0.1, np.float32))
    assert item.length == len(item.encode()) == 1


def test_a_recording_that_cannot_fit_is_refused_from_its_header():
    with pytest.raises(InvalidRequest, match=r"at least 2500 tokens.*/v1/audio/transcriptions"):
        items(multimodal(Graph()), "audio", wav(tones(300, seconds=100)), room=100)
