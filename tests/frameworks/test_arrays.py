"""The fast statistics of arrays, against their definition."""

import numpy as np
import pytest

from tensortap.core.statistics import summarize
from tensortap.injector.host.arrays import ArrayOps
from tensortap.injector.recording.selection import Form

GROUPS = ("moments", "zeros", "units", "l1", "abs", "histogram")
NORMAL = np.random.default_rng(0).normal(size=(70, 33, 64)).astype("float32")
ARRAYS = {
    "normal": NORMAL,
    "dead": np.maximum(NORMAL - np.arange(64, dtype="float32") / 8, 0),
    "saturated": np.tanh(4 * NORMAL),
    "large mean": NORMAL + 1e4,
    "huge": NORMAL * 1e30,
    "tiny": NORMAL * 1e-30,
    "nan": np.where(NORMAL > 3, np.nan, NORMAL),
    "infinite": np.where(NORMAL > 3, -np.inf, NORMAL),
    "zeros": 0 * NORMAL,
    "transposed": NORMAL.T,
    "float16": NORMAL.astype("float16"),
    "integers": (9 * NORMAL).astype("int64"),
    "empty": NORMAL[:0],
    "one number": np.array(2, "float32"),
}


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("name", ARRAYS)
def test_the_fields_and_the_copy_are_right(name, axis):
    array = ARRAYS[name]
    axis = axis if array.ndim else -1
    with np.errstate(all="ignore"):
        reading = ArrayOps().read(array, Form(GROUPS, full=True), axis)
    np.testing.assert_allclose(reading.fields, summarize(array, GROUPS, axis), rtol=2e-5)
    np.testing.assert_array_equal(reading.values.data, array, strict=True)
    assert not np.shares_memory(reading.values.data, array)
