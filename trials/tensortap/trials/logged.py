"""The numbers that a script logged to a trainer or a tracker, and what their names tell about them."""

from __future__ import annotations

import re

import numpy as np

from tensortap.core.harmless import words_of
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.trials.analysis.samples import Samples
from tensortap.trials.analysis.stored import timeline_of
from tensortap.trials.reader.trial import TrialReader

PREFIX = "scalar/"


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({'|'.join(words.split())})(_|$)")


_BOOKKEEPING = _any_word(
    """^epoch$ epoch_epoch (train|trainer)_epoch global_step ^steps?$ ^iter(ation)?$ (total_)?timesteps (run)?times?
    elapsed duration seconds? secs? ms sps fps throughput speed flos flops mfu mem(ory)? lr learning_rate
    grad(ient)?_norm (num|total)_tokens tokens_seen epsilon"""
)
_LOWER_IS_BETTER = _any_word("loss(es)? err(or)? perplexity ppl nll r?mse mae mape [wc]er fid bp[bcd] crossentropy")
_HIGHER_IS_BETTER = _any_word(
    """acc(uracy)?\\d* top_?\\d f1 auc auroc precision recall rewards? rew returns? score bleu rouge\\w* m?iou dice m?ap
    r2 psnr ssim exact_match correlation pearsonr? spearmanr? success ndcg mrr"""
)


def is_logged(info: TensorInfo) -> bool:
    return info.kind is Kind.METRIC and info.name.startswith(PREFIX)


def logged_metrics(trial: TrialReader) -> dict[str, Samples]:
    """The values of each metric in the order of logging, by the name that the script gave it.

    Each has the TRAIN step in or after which it was logged, so steps may repeat.
    """
    trial = trial.with_health_record()
    names = [name for name in trial.tensor_names(regex=f"^{PREFIX}") if is_logged(trial.tensor(name).info)]
    if not names:
        return {}
    timeline = timeline_of(trial)
    trained, rows = timeline.select(timeline.keys, ModeKeys.TRAIN)
    metrics = {}
    for name in names:
        tensor = trial.tensor(name)
        if tensor.is_scalar and tensor.has_values:
            steps, values = tensor.series("value", ModeKeys.GLOBAL)
            before = np.searchsorted(timeline.globals[rows], steps, side="right")
            metrics[name.removeprefix(PREFIX)] = Samples(np.append(0, trained)[before], values)
    return metrics


def is_bookkeeping(name: str) -> bool:
    """Whether a metric is a counter, a speed or a setting, and so no measure of the model."""
    return is_higher_better(name) is None and bool(_BOOKKEEPING.search(words_of(name)))


def is_higher_better(name: str) -> bool | None:
    """None if the name does not tell."""
    words = words_of(name)
    if _LOWER_IS_BETTER.search(words):
        return False
    return True if _HIGHER_IS_BETTER.search(words) else None
