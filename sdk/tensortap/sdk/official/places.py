"""The platforms on which the official package runs a job: SageMaker, and its local mode."""

from __future__ import annotations

import os
import shutil
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Protocol

from botocore.exceptions import BotoCoreError, ClientError

from tensortap.containers.contract.layout import FILES_CHANNEL, Layout
from tensortap.containers.messages import say
from tensortap.core.errors import TensortapError
from tensortap.core.format import keys
from tensortap.core.stores import FolderStore, is_s3, open_store
from tensortap.core.upload import Uploader
from tensortap.sdk.job import RUNNING

#: The final status of a job that the SDK or SageMaker refused.
NOT_STARTED = "NotStarted"

_TRIAL_CHANNEL = "tensortap_trial"
_ASK_SECONDS = 15.0
_UNREACHABLE_SECONDS = 1800.0


class Platform(Protocol):
    #: Where the client can read the trial while the job runs, once the place is open.
    written: str

    def open(self) -> AbstractContextManager[dict[str, str]]:
        """Gives the channels to add to the job."""

    def paths(self, inside: str | None) -> tuple[str, str]:
        """The folder that the script writes to, and the trial as the job sees it. `inside` is the user's wish."""

    def final_status(self) -> str | None:
        """The job's TrainingJobStatus, or None while it may still run. It is called often."""

    def status_after(self, error: BaseException | None) -> str | None:
        """The same, once the SDK's call has returned or raised."""


class SageMaker:
    def __init__(self, session: Any, job_name: str, root: str) -> None:
        self._client = session.sagemaker_client
        self._name = job_name
        self._root = root
        self.written = f"{root}/debug-output"
        self._asked = self._answered = time.monotonic()

    def open(self) -> AbstractContextManager[dict[str, str]]:
        return nullcontext({FILES_CHANNEL: f"{self._root}/{FILES_CHANNEL}/"})

    def paths(self, inside: str | None) -> tuple[str, str]:
        return inside or Layout().spool.as_posix(), self.written

    def final_status(self) -> str | None:
        if time.monotonic() - self._asked < _ASK_SECONDS:
            return None
        try:
            return self._ask()
        except (BotoCoreError, ClientError) as error:
            if self._asked - self._answered > _UNREACHABLE_SECONDS:
                raise TensortapError(f"SageMaker has not described it for half an hour: {error}") from None
            return None

    def status_after(self, error: BaseException | None) -> str | None:
        if getattr(error, "operation_name", "") != "CreateTrainingJob":
            try:
                return self._ask()
            except (BotoCoreError, ClientError) as refusal:
                if _code(refusal) not in ("ValidationException", "ResourceNotFound"):
                    return None
        return NOT_STARTED

    def _ask(self) -> str | None:
        self._asked = time.monotonic()
        status = str(self._client.describe_training_job(TrainingJobName=self._name)["TrainingJobStatus"])
        self._answered = time.monotonic()
        return None if status in RUNNING else status


class LocalMode:
    """The job writes to a folder of this machine, which local mode mounts as it does any channel.

    A trial on S3 is uploaded from here, so the container needs neither credentials nor a way to reach the server.
    """

    def __init__(self, trial: str) -> None:
        self._trial = self.written = trial

    @contextmanager
    def open(self) -> Iterator[dict[str, str]]:
        with ExitStack() as stack:
            config = stack.enter_context(tempfile.TemporaryDirectory(prefix="tensortap-"))
            if is_s3(self._trial):
                stack.enter_context(self._spooling())
            os.makedirs(self.written, exist_ok=True)
            _keep_access(self.written)
            yield {FILES_CHANNEL: config, _TRIAL_CHANNEL: self.written}

    @contextmanager
    def _spooling(self) -> Iterator[None]:
        self.written = tempfile.mkdtemp(prefix="tensortap-spool-")
        spool = FolderStore(self.written)
        remote = open_store(self._trial)
        uploader = Uploader(spool, remote, lambda stream: True, say)
        uploader.start()
        try:
            yield
        finally:
            if uploader.finish():
                for folder in set(spool.folders()) - {keys.INDEX, keys.TENSORS}:
                    for key in spool.list(folder):
                        remote.put_file(key, spool.path(key))
                shutil.rmtree(self.written, ignore_errors=True)

    def paths(self, inside: str | None) -> tuple[str, str]:
        folder = Layout().channel(_TRIAL_CHANNEL).as_posix()
        return folder, folder

    def final_status(self) -> str | None:
        return None

    def status_after(self, error: BaseException | None) -> str:
        if isinstance(error, KeyboardInterrupt):
            return "Stopped"
        return "Completed" if error is None else "Failed"


def _code(error: Exception) -> str:
    return str(error.response.get("Error", {}).get("Code")) if isinstance(error, ClientError) else ""


def _keep_access(folder: str) -> None:
    """Local mode runs its containers as root. A default ACL lets this user change and delete what they write here."""
    owner = 0x01
    named_user = 0x02
    group = 0x04
    mask = 0x10
    others = 0x20
    rights = {owner: 7, named_user: 7, group: 5, mask: 7, others: 5}
    entries = b"".join(struct.pack("<HHI", tag, bits, os.getuid()) for tag, bits in rights.items())
    with suppress(OSError, AttributeError):  # not every file system has ACLs; Docker Desktop needs none
        os.setxattr(folder, "system.posix_acl_default", struct.pack("<I", 2) + entries)
