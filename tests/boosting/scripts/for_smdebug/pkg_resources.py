"""What the real smdebug needs of a module that setuptools no longer has, to learn the version of XGBoost."""

from types import SimpleNamespace

import xgboost
from packaging.version import parse as parse_version

__all__ = ["get_distribution", "parse_version"]


def get_distribution(name):
    return SimpleNamespace(version=xgboost.__version__)
