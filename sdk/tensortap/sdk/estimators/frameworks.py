"""An estimator for each framework that has an image."""

from __future__ import annotations

import platform
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any, Literal

from tensortap.containers.images.frameworks import find_framework, is_release_of, python_of
from tensortap.containers.messages import say
from tensortap.sdk.estimators.estimator import Estimator
from tensortap.sdk.inputs import Inputs
from tensortap.sdk.plan import JobPlan, Location


class _FrameworkEstimator(Estimator):
    def __init__(
        self,
        entry_point: Location,
        framework_version: str | None = None,
        py_version: str | None = None,
        source_dir: Location | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        image_uri: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.framework_version = framework_version
        self.py_version = py_version
        super().__init__(
            image_uri, entry_point=entry_point, source_dir=source_dir, hyperparameters=hyperparameters, **kwargs
        )

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.instance_type.startswith("local"):  # on SageMaker, finding the image takes a call
            self.training_image_uri()

    def _plan(self, inputs: Inputs, job_name: str | None) -> JobPlan:
        plan = super()._plan(inputs, job_name)
        if not self._backend().uses_image:
            self._say_if_other_versions()
        return plan

    def _say_if_other_versions(self) -> None:
        here = "but the job runs in this environment, which has"
        if python_of(str(self.py_version)) not in (None, sys.version_info[:2]):
            say(f"py_version is {self.py_version!r}, {here} Python {platform.python_version()}.")
        if self.framework_version:
            package = find_framework(str(self._framework)).package
            # The distribution may have another name, such as tensorflow_cpu.
            installed = [metadata.version(name) for name in metadata.packages_distributions().get(package, ())]
            if not any(is_release_of(version, self.framework_version) for version in installed):
                found = f"{package} {installed[0]}" if installed else f"no {package}"
                say(f"framework_version is {self.framework_version!r}, {here} {found}.")


class PyTorch(_FrameworkEstimator):
    """An `Estimator` whose default image has PyTorch."""

    _framework = "pytorch"


class TensorFlow(_FrameworkEstimator):
    """An `Estimator` whose default image has TensorFlow.

    The script gets `--model_dir` only if `model_dir` is given. SageMaker always passes one, which breaks scripts that
    do not expect it.
    """

    _framework = "tensorflow"

    def __init__(self, *args: Any, model_dir: str | Literal[False] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if model_dir:
            self.set_hyperparameters(model_dir=model_dir)


class MXNet(_FrameworkEstimator):
    """An `Estimator` whose default image has MXNet."""

    _framework = "mxnet"


class XGBoost(_FrameworkEstimator):
    """An `Estimator` whose default image has XGBoost. `framework_version` may be written as AWS does, as in "1.7-1"."""

    _framework = "xgboost"

    def __init__(self, entry_point: Location, framework_version: str | None = None, *args: Any, **kwargs: Any) -> None:
        # SageMaker has these in another order here than for the other frameworks.
        kwargs |= dict(zip(("source_dir", "hyperparameters", "py_version", "image_uri"), args, strict=False))
        version = framework_version.partition("-")[0] if isinstance(framework_version, str) else framework_version
        super().__init__(entry_point, version, **kwargs)
