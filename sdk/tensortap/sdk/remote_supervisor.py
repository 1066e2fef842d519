"""Supervises a trial from a client, while workers elsewhere write and upload it."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from tensortap.containers.contract.layout import Layout
from tensortap.containers.messages import say
from tensortap.containers.supervisor.child import Command
from tensortap.containers.supervisor.supervisor import script_variables
from tensortap.core.config import parse_config
from tensortap.core.config.parser import RULE_COLLECTIONS
from tensortap.core.config.rules import rules_of
from tensortap.core.errors import StoreError
from tensortap.core.format import keys
from tensortap.core.format.markers import Markers
from tensortap.core.secrets import Secrets
from tensortap.core.stores import open_store
from tensortap.sdk.job import rule_statuses


class RemoteSupervisor:
    """Evaluates the rules from the moment it is made, and records how the job ended.

    Attributes:
        path: The trial.
        live_path: The same. The rules read it there.
        document: The workers' config, less its paths.
        secrets: What is scrubbed from the text that it records.
    """

    def __init__(self, document: Mapping[str, Any], path: str, job_name: str, secrets: Secrets) -> None:
        self.secrets = secrets
        self.path = path
        self.live_path = path
        self.job_name = job_name
        self.is_first_host = True
        self.rules = rules_of(document)
        self.document = {key: value for key, value in document.items() if key != "Rules"}
        self.stream = keys.Stream.new(keys.new_token(), "host")
        self._store = open_store(self.live_path)
        self._markers: Markers | None = None
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._results: list[dict[str, Any]] = []
        self._created = datetime.now(timezone.utc)
        self._live = None
        if self.rules:
            from tensortap.containers.supervisor.rules.live import LiveRules  # loads NumPy

            self._scratch = tempfile.TemporaryDirectory(prefix="tensortap-")
            self._live = LiveRules(self, Layout(Path(self._scratch.name)).rule_results, secrets)
            variables = script_variables()
            self._live.start(Command(job_name, (), variables, os.getcwd()), variables, lambda: False)

    def add_needs(self, needs: Sequence[Mapping[str, Any]]) -> None:
        self.document[RULE_COLLECTIONS] = list(needs)
        parse_config(self.document, "What the rules need")

    def keep(self, key: str, data: bytes) -> None:
        try:
            self._store.put(key, data)
        except StoreError as error:
            say(f"{error} The trial lacks {key}.")

    def stop_reason(self) -> str:
        return (self._live and self._live.watch()) or ""

    def announce(self) -> None:
        """Starts the trial and its heartbeat. Raises `StoreError`.

        A client that the job may outlive leaves this out, or the trial would read as lost once it has gone.
        """
        self._start_markers()
        threading.Thread(target=self._beat, name="tensortap-heartbeat", daemon=True).start()

    def begin_next_attempt(self, status: str, reason: str, **facts: Any) -> None:
        """Ends this attempt as given. The next one has the `facts` in its metadata."""
        with self._lock:
            self._end_markers(status, reason)
            self.stream = keys.Stream.new(keys.new_token(), "host")
            with suppress(StoreError):  # `end` tries again, and says so
                self._start_markers(**facts)

    def end(self, status: str, reason: str) -> None:
        with self._lock:
            self._ended.set()
            self._end_markers(status, reason)
        if self._live:
            self._live.finish(status == "stopped", lambda: False)
            self._read_results()
            self._scratch.cleanup()

    def rule_statuses(self) -> list[dict[str, Any]]:
        return rule_statuses(self.rules, self._read_results(), "InProgress", self._created, f"local:{self.job_name}")

    def _read_results(self) -> list[dict[str, Any]]:
        if self._live:
            self._results = Layout(Path(self._scratch.name)).read_rule_results() or self._results
        return self._results

    def _start_markers(self, **facts: Any) -> Markers:
        rules = {"rules": [spec.describe() for spec in self.rules]} if self.rules else {}
        markers = Markers(self._store, self.stream)
        markers.start({"job_name": self.job_name, **rules, **facts})
        self._markers = markers
        return markers

    def _end_markers(self, status: str, reason: str) -> None:
        try:
            (self._markers or self._start_markers()).end(status, self.secrets.scrub(reason))
        except StoreError as error:
            say(f"{error} The trial may read as lost.")
        self._markers = None

    def _beat(self) -> None:
        while not self._ended.wait(1):
            with self._lock, suppress(StoreError):
                if self._markers:
                    self._markers.beat()
