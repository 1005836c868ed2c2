import pytest

from tests.support.hub import running_hub


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "hub") as running:
        yield running
