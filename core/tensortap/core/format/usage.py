"""The column in which a worker notes what its process uses. It is in no catalogue, so it is no tensor of the trial."""

from __future__ import annotations

from tensortap.core.format.segment import Column

#: docs/format.md says what each field measures. One that is not known is NaN.
USAGE = Column(
    "tensortap/usage",
    "float64",
    0,
    ("time", "cpu", "memory", "peak_memory", "gpu_memory", "gpu_capacity", "reading", "waiting", "writing"),
)
