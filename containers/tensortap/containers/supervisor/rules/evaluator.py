"""The process in which rules run, so that none can hold up or bring down the supervisor.

It answers each line of JSON on stdin with one on stdout. What a rule prints goes to stderr.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from typing import Any

from tensortap.core.config import RuleSpec
from tensortap.core.config.rules import parse_rules
from tensortap.core.errors import ConfigError, ObjectMissing, StoreError, TrialNotFound
from tensortap.core.stores import FolderStore, is_s3, open_store
from tensortap.trials.reader.index import Index
from tensortap.trials.rules import Rule, evaluate
from tensortap.trials.rules.custom import CustomRule
from tensortap.trials.rules.specs import built_in_rule
from tensortap.trials.trial import Trial


class _SpoolStore(FolderStore):
    """The local copy of a trial. Tensors that were deleted after their upload are read from S3."""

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
    """Evaluates each rule on the job's attempts in order. It moves on only after a check saw all of an attempt."""

    def __init__(self, folder: str, trial: str) -> None:
        self._store = open_store(folder) if is_s3(folder) else _SpoolStore(folder, trial)
        self._rules: dict[str, Rule] = {}
        self._attempts: dict[str, int] = {}
        self._trials: dict[int, Trial] = {}
        self._first_attempt: int | None = None

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        (spec,) = parse_rules([request["rule"]])
        try:
            if spec.name not in self._rules:
                self._rules[spec.name] = _new_rule(spec)
        except ConfigError as error:
            return {"refused": str(error)}
        except (Exception, SystemExit) as error:
            return {"broken": f"The rule could not be loaded: {error!r}."}
        try:
            return self._check(spec) if request["check"] else {"needs": list(self._rules[spec.name].needs)}
        except (TrialNotFound, StoreError) as error:  # a job elsewhere has not begun it, or S3 does not answer now
            return {"findings": [], "skipped": str(error), "crashed": False}

    def _check(self, spec: RuleSpec) -> dict[str, Any]:
        began = time.process_time()
        first = Index(self._store, -1, None).launch_attempts[0]  # earlier ones are of other jobs that wrote here
        if self._first_attempt is None or first < self._first_attempt:  # hosts turn out to be one launch
            self._first_attempt = first
            self._attempts.clear()
            self._trials.clear()
        while True:
            number = self._attempts.setdefault(spec.name, self._first_attempt)
            trial = self._trial(number)
            is_over = number < trial.attempts - 1
            answer = self._check_attempt(self._rules[spec.name], trial)
            if answer["findings"] or answer["behind"] or not is_over:
                break
            self._attempts[spec.name] = number + 1
            self._rules[spec.name] = _new_rule(spec)  # it may keep state from step to step
            self._trials = {key: one for key, one in self._trials.items() if key in self._attempts.values()}
        if is_over or number > self._first_attempt:
            for finding in answer["findings"]:
                finding["message"] = f"In attempt {number}: {finding['message']}"
        return {**answer, "seconds": time.process_time() - began}

    def _trial(self, attempt: int) -> Trial:
        if attempt not in self._trials:
            index = Index(self._store, attempt, None)
            index.patience = 0  # a rule that waits for a step is asked again instead
            self._trials[attempt] = Trial(index)
        trial = self._trials[attempt]
        trial.refresh_data()
        return trial

    def _check_attempt(self, rule: Rule, trial: Trial) -> dict[str, Any]:
        outcome = evaluate(rule, trial)
        is_empty = not trial.tensor_names()
        reason = outcome.skipped.reason if outcome.skipped else ""
        if is_empty:
            reason = " ".join(["Nothing captured.", *dict.fromkeys(gap.reason for gap in trial.gaps), reason])
        problems = [finding.to_json() for finding in outcome.findings if finding.is_problem]
        return {
            "findings": problems,
            "skipped": reason.strip(),
            "crashed": outcome.crashed and not is_empty,
            "behind": isinstance(rule, CustomRule) and rule.is_behind,
        }


def _new_rule(spec: RuleSpec) -> Rule:
    return CustomRule(spec) if spec.source else built_in_rule(spec)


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
