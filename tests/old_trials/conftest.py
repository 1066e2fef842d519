import shutil
from pathlib import Path

import pytest

from tensortap.trials.reader.smdebug import snapshot

SAMPLES = Path(__file__).parent / "samples"
NAMES = sorted(path.stem for path in SAMPLES.glob("*.json"))
OF_NETWORKS = [name for name in NAMES if not name.startswith("xgboost")]


@pytest.fixture(autouse=True)
def _long_ago(monkeypatch):
    """However recently the samples were made, no job that wrote one is still running."""
    monkeypatch.setattr(snapshot, "_MOST_PATIENCE_SECONDS", 0)


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: Path(shutil.copytree(SAMPLES / name, tmp_path / name))
