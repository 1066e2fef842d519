"""Ray's former `TorchTrainer` and `TrainingOperator`, on today's Ray actors. docs/ray.md describes them."""

from importlib.util import find_spec

if absent := [name for name in ("ray", "torch") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f'tensortap.sdk.ray needs {" and ".join(absent)}. In a clone of tensortap: pip install ".[ray]"', name=absent[0]
    )

from tensortap.sdk.ray.group import WorkerFailed
from tensortap.sdk.ray.metrics import NUM_SAMPLES, AverageMeterCollection
from tensortap.sdk.ray.operator import TrainingOperator
from tensortap.sdk.ray.trainer import TorchTrainer, TrainingStopped

__all__ = [
    "NUM_SAMPLES",
    "AverageMeterCollection",
    "TorchTrainer",
    "TrainingOperator",
    "TrainingStopped",
    "WorkerFailed",
]
