"""Says at once when a job hangs, with no rule in its config. It costs a listing of one folder until a worker stalls."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import suppress

from tensortap.containers.messages import say
from tensortap.containers.supervisor.recording import Recording
from tensortap.containers.supervisor.rules.process import EvaluatorProcess

_POLL_SECONDS = 1.0
#: A long evaluation is a stall too, so the checks of one stall become rarer.
_LONGEST_PAUSE = 20.0
_CHECK_SECONDS = 60.0
_REQUEST = {"rule": {"RuleConfigurationName": "hang", "RuleParameters": {"rule_to_invoke": "hang"}}, "check": True}


class HangReporter:
    def __init__(self, recording: Recording, python: str, variables: Mapping[str, str]) -> None:
        self._recording = recording
        self._process = EvaluatorProcess(python, (recording.live_path, recording.path), variables, "/")
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensortap-hangs", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._ended.set()
        self._thread.join(_CHECK_SECONDS)

    def _run(self) -> None:
        pause = _POLL_SECONDS
        has_spoken = False
        while not self._ended.wait(pause):
            if not self._has_stalled_worker():
                if has_spoken:
                    say("The job no longer stands still.")
                has_spoken = False
                pause = _POLL_SECONDS
                self._process.close()
            elif not has_spoken:
                has_spoken = self._check()
                pause = _POLL_SECONDS if has_spoken else min(1.2 * pause, _LONGEST_PAUSE)
        self._process.close()

    def _has_stalled_worker(self) -> bool:
        with suppress(OSError):
            return any(one.stat().st_size for one in self._recording.stack_files())
        return False

    def _check(self) -> bool:
        findings = (self._process.ask(_REQUEST, _CHECK_SECONDS, self._ended.is_set) or {}).get("findings", [])
        for finding in findings:
            say(f"{finding['severity'].upper()} hang: {finding['message']} Fix: {finding['fix']}")
            self._process.close()
        return bool(findings)
