"""A job as plain data. An estimator makes the plan, and a back end only carries it out."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from tensortap.containers.contract import hyperparameters as names
from tensortap.containers.images.frameworks import Framework, find_framework
from tensortap.core import environment
from tensortap.core.config import RuleSpec, parse_config
from tensortap.core.config.rules import rules_of
from tensortap.core.errors import ConfigError
from tensortap.core.git import git_state
from tensortap.core.secrets import Secrets
from tensortap.core.stores import is_s3, open_store

Location = str | os.PathLike[str]
DEFAULT_OUTPUT = "trials-out"
TENSORBOARD_IN_CONTAINER = "/opt/ml/output/tensorboard"
_NAME_LENGTH = 63
_DISTRIBUTION = '{"torch_distributed": {"enabled": True}}'
_TORCHRUN = ("torch_distributed", "pytorchddp")
_MIRRORED = "multi_worker_mirrored_strategy"


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    """Every path is absolute, or on S3.

    Attributes:
        image: None for an image of the framework, in `framework_version` and `py_version`.
        source: A folder, a tar file or one script. None when the image holds the code.
        hyperparameters: All of hyperparameters.json.
        channels: The path of each channel that has one.
        channel_settings: What a `TrainingInput` adds to a channel's path, or all of a channel that is a file system,
            in the form of CreateTrainingJob.
        output: Where model.tar.gz goes.
        debug: debughookconfig.json less its paths. Like `trial`, it is None when nothing is recorded.
        container_trial: Where the script writes the trial inside a container, if not in the usual place.
        checkpoints: A folder whose files the job starts with, in `container_checkpoints`, and adds to.
        tensorboard: Where the event files that are written to `container_tensorboard` go.
        cloud: The fields of `CloudSettings`, which local back ends ignore.
        not_kept: For a job that was found by its name, its settings that no estimator of ours can repeat.
    """

    name: str
    instance_type: str
    framework: str | None
    image: str | None
    source: str | None
    dependencies: list[str]
    hyperparameters: dict[str, str]
    environment: dict[str, str]
    channels: dict[str, str]
    output: str
    trial: str | None
    debug: dict[str, Any] | None
    container_trial: str | None
    framework_version: str | None = None
    py_version: str | None = None
    channel_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    hosts: int = 1
    checkpoints: str | None = None
    container_checkpoints: str | None = None
    tensorboard: str | None = None
    container_tensorboard: str = TENSORBOARD_IN_CONTAINER
    gpus: str | int | None = None
    shm_size: str | int | None = None
    cloud: dict[str, Any] = field(default_factory=dict)
    not_kept: list[str] = field(default_factory=list)

    @property
    def max_run(self) -> float:
        return float(self.hyperparameters[names.MAX_RUN])

    @property
    def model_data(self) -> str:
        return f"{self.output}/model.tar.gz"

    @property
    def s3_paths(self) -> list[str]:
        """All that the job reads or writes on S3."""
        others = [path for rule in self.rules for path in rule.other_trials]
        inputs = [self.source, *self.dependencies, *self.channels.values(), *others]
        paths = [*inputs, self.output, self.trial, self.checkpoints, self.tensorboard]
        return [path for path in paths if path and is_s3(path)]

    def root_of(self, path: str | None) -> str:
        """The path as the user gave it, for `output`, `trial` or `tensorboard`. Each of those is ROOT/JOB/FOLDER."""
        return str(path).rpartition(f"/{self.name}/")[0]

    @property
    def rules(self) -> tuple[RuleSpec, ...]:
        return rules_of(self.debug or {})

    def own_image(self, cuda: bool) -> Framework:
        """The image of tensortap's that suits the job. Raises `ConfigError` if there is none."""
        return find_framework(str(self.framework)).variant(self.framework_version, self.py_version, cuda)

    def secrets(self) -> Secrets:
        keep = parse_config(self.debug or {}).options.keep_arguments
        return names.Hyperparameters(self.hyperparameters).secrets({**os.environ, **self.environment}, keep)


def locate(path: Location) -> str:
    """A folder, file:// or s3:// path in its absolute form."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"{path!r} is not a path. Give a folder, a file:// path or an s3:// path.")
    return open_store(path).location


def existing(path: Location, what: str) -> str:
    located = locate(path)
    if not is_s3(located) and not os.path.exists(located):
        raise ConfigError(f"{what} is {os.fspath(path)!r}, but {located} does not exist. Check the path.")
    return located


def new_job_name(base: str) -> str:
    suffix = f"{datetime.now(timezone.utc):%Y-%m-%d-%H-%M-%S}-{os.urandom(2).hex()}"
    stem = re.sub(r"[^A-Za-z0-9]+", "-", base)[: _NAME_LENGTH - len(suffix) - 1].strip("-")
    return f"{stem or 'job'}-{suffix}"


def check_job_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII) or len(name) > _NAME_LENGTH:
        raise ConfigError(f"job_name is {name!r}. Use up to {_NAME_LENGTH} letters, digits and hyphens.")
    return name


def plan_source(entry_point: Location | None, source_dir: Location | None) -> tuple[str | None, str | None]:
    """The code to ship, and the script's path within it."""
    if entry_point is None:
        if source_dir is not None:
            raise ConfigError("source_dir needs an entry_point. Name the script to run.")
        return None, None
    if source_dir is None:
        source = existing(entry_point, "entry_point")
        if not os.path.isfile(source):
            raise ConfigError(f"entry_point is {source}, which is not a local file. Name the script to run.")
        return source, os.path.basename(source)
    source = existing(source_dir, "source_dir")
    program = os.path.normpath(entry_point)
    if os.path.isdir(source):
        program = os.path.relpath(os.path.join(source, program), source)
        if program.split(os.sep)[0] == os.pardir or not os.path.isfile(os.path.join(source, program)):
            raise ConfigError(f"{source} has no file {os.fspath(entry_point)!r}. Give entry_point from source_dir on.")
    return source, program.replace(os.sep, "/")


def commit_hyperparameters(source: str | None) -> dict[str, Any]:
    """The code's git commit, as a hyperparameter that `train` turns into the variable of the same name."""
    if source is None or is_s3(source):
        return {}
    state = git_state(source if os.path.isdir(source) else os.path.dirname(source))
    return {environment.GIT.lower(): state} if state else {}


def plan_environment(given: Mapping[str, Any]) -> dict[str, str]:
    for name, value in given.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^=\0]+", name) or "\0" in str(value):
            raise ConfigError(f"environment cannot hold {name!r}. A name has no '=', and neither part a NUL character.")
    return {name: str(value) for name, value in given.items()}


def distribution_hyperparameters(distribution: object) -> dict[str, Any]:
    """The `distribution` argument, as the hyperparameters that `train` reads."""
    if not isinstance(distribution, Mapping | None):
        raise ConfigError(f"distribution is {distribution!r}. Give {_DISTRIBUTION}.")
    found: dict[str, Any] = {}
    for kind, options in (distribution or {}).items():
        if isinstance(options, Mapping) and options.get("enabled") is False:
            continue
        if kind not in (*_TORCHRUN, _MIRRORED):
            raise ConfigError(
                f"distribution has {kind!r}, which is not supported: only AWS's toolkit starts its workers. Give "
                f"{_DISTRIBUTION} for PyTorch, or the same with {_MIRRORED} for TensorFlow."
            )
        if not isinstance(options, Mapping) or options.get("enabled") is not True:
            raise ConfigError(f"distribution has {options!r} for {kind!r}. Give {_DISTRIBUTION}.")
        known = ["enabled"] if kind == _MIRRORED else ["enabled", "processes_per_host"]
        if unknown := sorted(map(str, options.keys() - known)):
            raise ConfigError(f"distribution has {unknown[0]!r} for {kind!r}. Use {' and '.join(known)}.")
        found[names.MULTI_WORKER_MIRRORED if kind == _MIRRORED else names.TORCH_DISTRIBUTED] = True
        if (processes := options.get("processes_per_host")) is not None:
            found[names.PROCESSES] = check_count(processes, "processes_per_host")
    if found.keys() >= {names.MULTI_WORKER_MIRRORED, names.TORCH_DISTRIBUTED}:
        raise ConfigError(f"distribution has both torch_distributed and {_MIRRORED}. Keep one.")
    return found


def check_count(count: Any, argument: str, least: int = 1) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < least:
        raise ConfigError(f"{argument} is {count!r}. Give a whole number of at least {least}.")
    return int(count)
