import json
from pathlib import Path

import numpy as np
import pytest

from tensortap.core.stores import FolderStore, open_store
from tests.frameworks.running import run


def read_back(folder):
    """By subfolder, run and tag: rows of a step, a scalar or a histogram, and a time."""
    return json.loads(run("tensorflow", Path(__file__).with_name("read_back.py"), folder, cwd=folder).stdout)


def download(path, folder):
    remote = open_store(path)
    for key in remote.list(""):
        FolderStore(str(folder)).put(key, remote.read(key))


def points(rows):
    return {step: value for step, value, _ in rows}


def assert_histogram(found, values):
    values = np.asarray(values, np.float64).ravel()
    counts, edges = np.histogram(values, 32)
    assert (found["bucket"], found["bucket_limit"]) == ([0, *counts], pytest.approx(edges.tolist()))
    assert [found[key] for key in ("min", "max", "num", "sum", "sum_squares")] == pytest.approx(
        [values.min(), values.max(), values.size, values.sum(), values @ values], rel=1e-5, abs=1e-6
    )
