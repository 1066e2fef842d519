"""AWS's launchers that `train` can run in the place of the script, and the distributions that only they start."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Mapping, Sequence

from tensortap.containers.contract.hyperparameters import Hyperparameters

#: As the command of `train`: AWS's training toolkit if the image has it, and else the script itself.
TOOLKIT = "--toolkit"
_TOOLKIT_PACKAGE = "sagemaker_training"
#: The hyperparameters that ask for a way of starting workers that only the toolkit has, with what they ask for.
MPI_DISTRIBUTIONS = {
    "sagemaker_mpi_enabled": "MPI",
    "sagemaker_distributed_dataparallel_enabled": "SageMaker's data parallel library, which pytorchddp also means",
}
TOOLKIT_DISTRIBUTIONS = {
    **MPI_DISTRIBUTIONS,
    "sagemaker_parameter_server_enabled": "parameter servers",
    "sagemaker_pytorch_xla_multi_worker_enabled": "PyTorch XLA",
}
DISTRIBUTION_ADVICE = (
    "Use the distribution torch_distributed for PyTorch, or multi_worker_mirrored_strategy for TensorFlow."
)


def asked_distribution(given: Hyperparameters, kinds: Mapping[str, str]) -> str | None:
    """The first of `kinds` that the job asks for."""
    return next((kind for name, kind in kinds.items() if given.is_on(name)), None)


def replaces_image_entry_point(command: Sequence[str]) -> bool:
    """Whether the job, without us, would have run the image's entry point. One with a command of its own would not."""
    return not command or command[0] == TOOLKIT


def launcher_arguments(command: Sequence[str]) -> tuple[str, ...]:
    """How to run the command of `train`. Empty if there is no other launcher, and we start the script."""
    if command and command[0] == TOOLKIT:
        has_toolkit = importlib.util.find_spec(_TOOLKIT_PACKAGE) is not None
        command = [sys.executable, "-m", f"{_TOOLKIT_PACKAGE}.cli.train"] if has_toolkit else []
    return (sys.executable, "-m", "tensortap.containers.wrapper", *command) if command else ()
