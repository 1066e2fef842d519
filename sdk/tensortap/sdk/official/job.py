"""One job of the official package: what we send along with it, and how the client follows it."""

from __future__ import annotations

import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from tensortap.containers.contract.layout import FILES_CHANNEL
from tensortap.containers.images.kit import pack_kit
from tensortap.containers.launchers import DISTRIBUTION_ADVICE, TOOLKIT
from tensortap.containers.messages import say
from tensortap.containers.supervisor.notices import RULES, read_notice
from tensortap.containers.supervisor.rules.webhook_variables import webhook_variables, without_webhooks
from tensortap.core import environment, launched
from tensortap.core.config.rules import rules_of
from tensortap.core.errors import ConfigError, TensortapError
from tensortap.core.format import keys
from tensortap.core.stores import is_s3, open_store
from tensortap.sdk.backends.identity import use_session_for
from tensortap.sdk.backends.sagemaker.images import check_python
from tensortap.sdk.backends.sagemaker.request import CONFIG_IN_JOB, KIT, KIT_COMMAND
from tensortap.sdk.debugger.config_files import config_files
from tensortap.sdk.debugger.configs import DebuggerHookConfig
from tensortap.sdk.job import rule_statuses
from tensortap.sdk.official.places import NOT_STARTED, LocalMode, Platform, SageMaker
from tensortap.sdk.plan import DEFAULT_OUTPUT, locate
from tensortap.sdk.verdict import say_job_verdict

_POLL_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A job that the SDK is about to start.

    Attributes:
        entry_point: The request's ContainerEntrypoint. Empty if the job would start the image's own.
        has_script: Whether the job names a script for the image's own entry point to run.
        mpi: The name of the distribution, if the workers of further hosts are started through MPI.
    """

    name: str
    session: Any
    local: bool
    image: str | None
    entry_point: Sequence[str]
    has_script: bool
    mpi: str | None
    isolated: bool
    output: str | None
    kms_key: str | None


class OfficialJob:
    """A job of the official SDK that is being recorded. Our `train` runs in it, around whatever it would have run.

    Attributes:
        entry_point: What replaces the request's ContainerEntrypoint. None for an image that holds its code.
        channels: The folders or s3:// paths to add to the job's, by name.
        variables: What to add to its environment.
    """

    def __init__(self, launch: Launch, hook: DebuggerHookConfig, document: Mapping[str, Any]) -> None:
        self.name = launch.name
        self._launch = launch
        self._hook = hook
        self._document = document
        root = f"{locate(hook.s3_output_path or launch.output or _default_output(launch))}/{launch.name}"
        self.trial = f"{root}/debug-output"
        command = launch.entry_point or [TOOLKIT] * launch.has_script
        self.entry_point = [*KIT_COMMAND, "train", *command] if command else None
        self._check()
        if is_s3(root):
            use_session_for([root], launch.session)
        self._platform: Platform = (
            LocalMode(self.trial) if launch.local else SageMaker(launch.session, launch.name, root)
        )
        self.channels: dict[str, str] = {}
        self.variables = webhook_variables(document)
        if launch.kms_key and not launch.local:
            self.variables[environment.KMS_KEY] = launch.kms_key
        if self.entry_point is None:  # the image's entry point may not be `train`, which would find the config
            self.variables[environment.CONFIG] = CONFIG_IN_JOB
        self._created = datetime.now(timezone.utc)
        self._status: str | None = None
        self._ended = threading.Event()

    def _check(self) -> None:
        launch = self._launch
        if not launch.local and not is_s3(self.trial):
            raise ConfigError(f"A job on SageMaker cannot write to {self.trial}. Give an s3:// path as s3_output_path.")
        if not launch.local and launch.isolated:
            raise ConfigError("With network isolation, the job cannot upload its trial. Turn that off to record it.")
        if launch.mpi:
            raise ConfigError(
                f"The job asks for {launch.mpi}. That starts the other hosts' workers over SSH, where they would not "
                f"be recorded. {DISTRIBUTION_ADVICE}"
            )
        if self.entry_point and launch.image:
            check_python(launch.image)
        others = (path for spec in rules_of(self._document) for path in spec.other_trials)
        if local := next((path for path in others if not is_s3(path)), None):
            raise ConfigError(f"A rule compares with {local}, which the job cannot see. Copy that trial to S3.")

    @contextmanager
    def launching(self, waits: bool) -> Iterator[None]:
        """Sets `channels`. The block is the SDK's call."""
        if open_store(self.trial).list(keys.INDEX):
            raise ConfigError(f"{self.trial} already holds a trial. Choose another job name.")
        with ExitStack() as opened:
            self.channels = opened.enter_context(self._platform.open())
            self._send_files()
            threading.Thread(target=self._follow, args=(opened.pop_all(),), name=self.name, daemon=True).start()
        launched.expect(self.trial, lambda: not self._ended.is_set())
        say(f"The trial of {self.name} is {self.trial}")
        try:
            yield
        except BaseException as error:
            self._after_the_call(error)
            raise
        if waits or self._launch.local:
            self._after_the_call(None)

    def wait(self, timeout: float | None = None) -> None:
        if not self._ended.wait(timeout):
            raise TimeoutError(f"The job {self.name} has not ended. Wait again, or stop it.")
        if self._status not in (None, NOT_STARTED):
            say_job_verdict(self.trial)

    def rule_statuses(self) -> list[dict[str, Any]]:
        ended = self._ended.is_set()
        results = read_notice(open_store(self.trial if ended else self._platform.written), RULES) or ()
        status = self._status if ended and self._status else "InProgress"
        return rule_statuses(rules_of(self._document), results, status, self._created, f"local:{self.name}")

    def _send_files(self) -> None:
        store = open_store(self.channels[FILES_CHANNEL])
        paths = self._platform.paths(self._hook.container_local_output_path)
        for key, data in config_files(without_webhooks(self._document), *paths).items():
            store.put(key, data)
        if self.entry_point:
            with tempfile.TemporaryDirectory(prefix="tensortap-") as scratch:
                pack_kit(Path(scratch, KIT))
                store.put_file(KIT, str(Path(scratch, KIT)))

    def _after_the_call(self, error: BaseException | None) -> None:
        self._status = self._status or self._platform.status_after(error)
        if self._status:
            self.wait()

    def _follow(self, opened: ExitStack) -> None:
        try:
            with opened:
                while not (status := self._status or self._platform.final_status()):
                    time.sleep(_POLL_SECONDS)
                self._status = status
        except TensortapError as error:
            say(f"The job {self.name} is no longer followed. {error}")
        finally:
            self._ended.set()


def _default_output(launch: Launch) -> str:
    if launch.local:
        return DEFAULT_OUTPUT
    return f"s3://{launch.session.default_bucket()}/{launch.session.default_bucket_prefix or ''}"
