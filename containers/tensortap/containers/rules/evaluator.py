"""The process in which rules run, so that none can hold up or bring down the supervisor.

It answers each line of JSON on stdin with one on stdout. What a rule prints goes to stderr.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from functools import cached_property
from typing import Any

from tensortap.core.config.rules import parse_rules
from tensortap.core.errors import ConfigError, ObjectMissing, StoreError, TrialNotFound
from tensortap.core.stores import FolderStore, is_s3, open_store
from tensortap.trials.index import Index
from tensortap.trials.rules import Rule, evaluate
from tensortap.trials.rules.custom import CustomRule
from tensortap.trials.rules.specs import built_in_rule
from tensortap.trials.trial import Trial


class _Spool(FolderStore):
    """Older tensors leave a spool once they are uploaded."""

    def __init__(self, folder: str, trial: str) -> None:
        super().__init__(folder)
        self._trial = trial

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            return super().read(key, start, stop)
        except ObjectMissing:
            if self._trial == self.location or not key.startswith("tensors/"):
                raise
            return open_store(self._trial).read(key, start, stop)


class _Evaluator:
    def __init__(self, folder: str, trial: str) -> None:
        self._store = open_store(folder) if is_s3(folder) else _Spool(folder, trial)
        self._rules: dict[str, Rule] = {}

    @cached_property
    def _trial(self) -> Trial:
        return Trial(Index(self._store, -1, None))

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        (spec,) = parse_rules([request["rule"]])
        try:
            if spec.name not in self._rules:
                self._rules[spec.name] = CustomRule(spec) if spec.source else built_in_rule(spec)
        except ConfigError as error:
            return {"refused": str(error)}
        except (Exception, SystemExit) as error:
            return {"broken": f"The rule could not be loaded: {error!r}."}
        rule = self._rules[spec.name]
        try:
            return self._check(rule) if request["check"] else {"needs": list(rule.needs)}
        except (TrialNotFound, StoreError) as error:  # a job elsewhere has not begun it, or S3 does not answer now
            return {"findings": [], "skipped": str(error), "crashed": False}

    def _check(self, rule: Rule) -> dict[str, Any]:
        began = time.process_time()
        self._trial._index.patience = 0  # a rule that waits for a step is asked again instead
        self._trial.refresh_data()
        outcome, is_empty = evaluate(rule, self._trial), not self._trial.tensor_names()
        reason = outcome.skipped.reason if outcome.skipped else ""
        if is_empty:
            reason = " ".join(["Nothing captured.", *dict.fromkeys(gap.reason for gap in self._trial.gaps), reason])
        problems = [finding.to_json() for finding in outcome.findings if finding.is_problem]
        return {
            "findings": problems,
            "skipped": reason.strip(),
            "crashed": outcome.crashed and not is_empty,
            "behind": isinstance(rule, CustomRule) and rule.is_behind,
            "seconds": time.process_time() - began,
        }


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    with open(os.dup(0)) as requests, open(os.dup(1), "w") as answers:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        os.nice(5)
        evaluator = _Evaluator(*sys.argv[1:])
        for line in requests:
            print(json.dumps(evaluator.answer(json.loads(line)), default=str), file=answers, flush=True)


if __name__ == "__main__":
    main()
