import pytest

from tests.offline.island import open_island


@pytest.fixture(scope="package")
def island():
    with open_island() as opened:
        yield opened


@pytest.fixture
def spool(tmp_path):
    """Where a script that runs in `tmp_path` spools."""
    return tmp_path / "ddp_guard" / "telemetry"
