"""The columns in which a worker notes what it uses. They are in no catalogue, so they are no tensors of the trial.

docs/format.md says what each field measures. One that is not known is NaN.
"""

from __future__ import annotations

from tensortap.core.format.segment import Column

#: The phases of a step that are timed. Stack samples divide them further.
TIMED_PHASES = ("script", "data", "forward", "backward", "communication", "update", "evaluation")

USAGE = Column(
    "tensortap/usage",
    "float64",
    0,
    ("time", "cpu", "memory", "peak_memory", "gpu_memory", "gpu_capacity", "reading", "waiting", "writing"),
)
MACHINE = Column("tensortap/machine", "float64", 0, ("time", "cpu_total", "cpu_busy", "io_wait", "gpu_busy", "starved"))
PHASES = Column("tensortap/phases", "float64", 0, ("time", *TIMED_PHASES))
DEVICE_PHASES = Column("tensortap/device_phases", "float64", 0, ("timed_steps", *TIMED_PHASES))
STEP_MEMORY = Column("tensortap/step_memory", "float64", 0, ("time", "host", "device", "loaders"))
