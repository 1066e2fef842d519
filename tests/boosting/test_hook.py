"""smdebug's XGBoost hook, beside the real one, and the trials that the real one writes."""

import pickle

import numpy as np
import pytest

from tensortap.core.config import RuleSpec
from tensortap.trials import create_trial, diagnose
from tensortap.trials.rules import evaluate
from tensortap.trials.rules.specs import built_in_rule
from tests.boosting.running import SCRIPTS, run
from tests.support import CACHE, REPOSITORY, missing
from tests.support.cli import tensortap
from tests.support.offline import SOURCE, run_offline
from tests.support.once import once

#: smdebug asks a module that setuptools no longer has for the version of a package that xgboost-cpu does not name.
PKG_RESOURCES = """
import xgboost
from packaging.version import parse as parse_version

def get_distribution(name):
    return type("Distribution", (), {"version": xgboost.__version__})
"""
HOOKS = ("defaults", "json", "everything")


def run_in_peer(folder, is_real):
    """Both run with the peer's XGBoost, so that they train the same trees."""
    peer = CACHE / "peer"
    if not (peer / ".installed").exists():
        missing("The real smdebug is not installed. `make peer` installs it.")
    (folder / "pkg_resources.py").write_text(PKG_RESOURCES)
    path = str(folder) if is_real else f"{SOURCE}:{REPOSITORY / 'compat'}"
    variables = {"PYTHONPATH": path, "SMDEBUG_TRAINING_END_DELAY_REFRESH": "0"}
    return run_offline(peer / "bin" / "python", SCRIPTS / "hooked.py", cwd=folder, **variables)


@pytest.fixture
def real(tmp_path_factory):
    return once(tmp_path_factory, "xgboost-hook-real", lambda folder: run_in_peer(folder, True))


@pytest.fixture
def ours(tmp_path_factory):
    return once(tmp_path_factory, "xgboost-hook", lambda folder: run_in_peer(folder, False))


def seen_in(done):
    return pickle.loads((done.folder / "seen.pickle").read_bytes())
