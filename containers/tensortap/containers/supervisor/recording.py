"""The supervisor's part of a trial: the script's config, the job's markers, and the upload."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensortap.containers.cluster import OtherHosts, wait_until
from tensortap.containers.contract.hosts import ONE_HOST, Hosts
from tensortap.containers.messages import say
from tensortap.core import environment
from tensortap.core.config import parse_config
from tensortap.core.config.parser import RULE_COLLECTIONS
from tensortap.core.config.rules import rules_of
from tensortap.core.errors import StoreError, TensortapError
from tensortap.core.format import keys
from tensortap.core.format.markers import Markers, read_marker
from tensortap.core.peers import is_lost_peer
from tensortap.core.stores import FolderStore, Store, open_store
from tensortap.core.upload import Uploader

_OTHER_HOSTS_SECONDS = 60
#: The same wait after a failure or a stop, when other hosts may hang and the scheduler waits for us.
_SHORT_WAIT_SECONDS = 15


def worker_failure(store: Store, token: str) -> str:
    """Why the first of a job's workers to fail says it did, or nothing."""
    try:
        streams = [found.stream for found in keys.parse_index(store.list(keys.INDEX)) if found.ended]
        ends = [read_marker(store, one.end_key) for one in streams if (one.token, one.role) == (token, "worker")]
    except TensortapError:
        return ""
    failures = sorted((end for end in ends if end.get("status") == "failed"), key=lambda end: end["time"])
    return str(failures[0].get("reason", "")) if failures else ""


class Recording:
    """A job's trial. The script writes to `folder`. With `remote`, that is a spool: a local copy that we upload.
    `shown` is the trial's path in messages, where a container has it under another.

    Creating it starts the trial, or raises `StoreError` if that cannot be written. Later writes never raise.
    """

    def __init__(
        self,
        document: Mapping[str, Any],
        folder: str,
        remote: str | None,
        facts: Mapping[str, Any],
        hosts: Hosts = ONE_HOST,
        shown: str = "",
    ) -> None:
        self._store = FolderStore(folder)
        self.path = open_store(remote).location if remote else self._store.location
        self.folder = self._store.location
        self.job_name = str(facts.get("job_name", ""))
        self.stream = hosts.new_stream(self.job_name)
        self.rules = rules_of(document)
        self._token = self.stream.token
        self._shown = shown or self.path
        #: The first host evaluates the rules. It reads all hosts' workers at `live_path`.
        self.is_first_host = hosts.rank == 0
        self.live_path = self.path if hosts.several else self.folder
        self._markers = Markers(self._store, self.stream)
        self._markers.start({**facts, "rules": [spec.describe() for spec in self.rules]} if self.rules else facts)
        self._warned = False
        self.delivered = False
        self.others = OtherHosts(self.path, self.stream)
        self._patience = _OTHER_HOSTS_SECONDS

        self.options = parse_config(document).options
        self._uploader = None
        if remote:
            bound = self.options.spool_megabytes
            self._uploader = Uploader(self._store, open_store(remote), self._owns, say, bound)
            self._uploader.sync()
            self._uploader.start()

        self._config = Path(tempfile.mkdtemp(prefix="tensortap-"), "config.json")
        own = {key: value for key, value in document.items() if key not in ("S3OutputPath", "Rules")}
        self._document = {**own, "LocalPath": self._store.location}
        self._config.write_text(json.dumps(self._document))

    def add_needs(self, needs: Sequence[Mapping[str, Any]]) -> None:
        """Has the script save what rules need. Raises `ConfigError` if that is not a list of collections."""
        document = {**self._document, RULE_COLLECTIONS: [*(self._document.get(RULE_COLLECTIONS) or ()), *needs]}
        parse_config(document, "What the rules need")
        self._config.write_text(json.dumps(document))

    def keep(self, key: str, data: bytes) -> None:
        """Adds an object to the trial after its end. It stays in the spool if the rest has."""
        try:
            open_store(self.path if self.delivered else self.folder).put(key, data)
        except StoreError as error:
            say(f"{error} The trial lacks {key}.")
        if self._uploader and not self.delivered:
            self._uploader.rescue()

    def stack_files(self) -> list[Path]:
        """Where this job's workers dump their stacks. A file is empty unless its worker stands still or has died."""
        with suppress(OSError), os.scandir(os.path.join(self.folder, keys.INDEX)) as entries:
            return [Path(one) for one in entries if one.name.endswith(keys.STACKS) and self._token in one.name]
        return []

    def variables(self) -> dict[str, str]:
        """The environment variables that turn injection on in the script and tie its streams to this job."""
        path = os.fspath(self._config)
        ours = {environment.JOB: self._token, environment.SHOWN_PATH: self._shown}
        return {environment.CONFIG: path, environment.SMDEBUG_CONFIG: path, **ours}

    def beat(self) -> None:
        self._write(self._markers.beat)

    def worker_failure(self) -> str:
        return worker_failure(self._store, self._token)

    def end(self, status: str, reason: str, exit_code: int, give_up: Callable[[], bool], detail: str = "") -> None:
        if status != "completed":
            self._patience = _SHORT_WAIT_SECONDS
        if status == "failed" and is_lost_peer(reason):
            # A trial fails with the words of the first host that does, which should be the one to blame.
            wait_until(lambda: self.others.have_ended() or self.others.include_a_failure(), self._patience, give_up)
        facts = {"exit_code": exit_code, **({"detail": detail} if detail else {})}
        self._write(lambda: self._markers.end(status, reason, **facts))
        shutil.rmtree(self._config.parent, ignore_errors=True)
        if self.is_first_host:
            self._say_if_empty()
        self.delivered = self._uploader is None or self._uploader.finish(give_up=give_up)

    def await_other_hosts(self, give_up: Callable[[], bool]) -> None:
        """Waits up to a minute, and only once, for the other hosts to end."""
        if self.delivered:
            wait_until(self.others.have_ended, self._patience, give_up)
        self._patience = 0

    def remove_spool(self) -> None:
        """Empties the spool of this job's streams, once they are `delivered`. A trial that is not a spool stays."""
        if self._uploader is None:
            return
        for key in [key for folder in (keys.INDEX, keys.TENSORS, keys.TENSORBOARD) for key in self._store.list(folder)]:
            if f"-{self._token}-" in key:
                self._store.delete(key)

    def _owns(self, stream: keys.Stream) -> bool:
        return stream.token == self._token

    def _say_if_empty(self) -> None:
        from tensortap.trials import create_trial  # not before the script has had the machine's memory
        from tensortap.trials.gaps import NOTHING

        try:
            trial = create_trial(self._store.location)
            said_by_worker = any(gap.what == NOTHING and gap.worker for gap in trial.gaps)
            if not (trial.tensor_names() or said_by_worker):
                say(f"Nothing captured. {' '.join(dict.fromkeys(gap.reason for gap in trial.gaps))}")
        except TensortapError as error:
            say(f"The trial cannot be read back: {error}")

    def _write(self, marker: Callable[[], None]) -> None:
        try:
            marker()
        except StoreError as error:
            if not self._warned:
                say(f"{error} The job goes on, but its trial may read as lost.")
            self._warned = True
