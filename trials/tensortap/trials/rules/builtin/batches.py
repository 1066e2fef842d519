"""Faults in how batches are drawn: their order, and rows that repeat."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensortap.core.format.events.data import (
    FixedOrderEvent,
    InputSketchEvent,
    LabelSketchEvent,
)
from tensortap.trials.analysis.progress import progress_of
from tensortap.trials.analysis.record import Record
from tensortap.trials.rules import charts, measures
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import counted, percent

_POOR_FIT = {"overfitting", "classes_not_in_training", "labels_carry_no_signal", "evaluation_data_differs"}


@rule(
    order=111,
    family=base.DATA,
    explains={"overfitting", "repeated_rows"},
    charts=[measures.REPEATED_BATCHES, charts.LOSS],
)
def workers_repeat_data(record: Record) -> Iterator[Finding]:
    """Each worker of a data loader gives the same batches."""
    for seen in record.sketches(InputSketchEvent):
        if seen.workers > 1 and seen.repeated_batches >= 0.3 and seen.bits >= 8:
            yield Finding(
                f"The data loader's {seen.workers} workers give the same data: {percent(seen.repeated_batches)} of the "
                "sampled batches are duplicates of one that it had already given in the same epoch.",
                "Give each worker of an IterableDataset its own shard, with get_worker_info(). If the data set draws "
                "random numbers from a generator of its own, seed that differently in each worker.",
                seen.step,
                seen.model,
            )


@rule(
    order=112,
    family=base.DATA,
    explains=base.NO_FLOW | _POOR_FIT,
    explained_by={"repeated_batch"},
    charts=[measures.DISTINCT_ROWS, charts.LOSS],
)
def repeated_rows(record: Record) -> Iterator[Finding]:
    """A data set gives the same sample for different indices. Rows with few possible values repeat by chance."""
    progress = progress_of(record)
    for seen in record.sketches(InputSketchEvent):
        is_rich = seen.distinct == 1 or seen.bits > 4 * math.log2(seen.distinct) + 4
        if not is_rich or seen.features < 2 or progress.is_contested:
            continue
        is_harmed = progress.went_badly or progress.lags(progress.evaluation)
        if seen.indices >= 32 and seen.distinct <= 0.3 * seen.indices:
            what = f"{seen.indices:,} indices of the data set gave only {counted(seen.distinct, 'different row')}"
            is_harmed |= seen.distinct <= 2 or seen.distinct_in_batch < 0.2
        elif seen.distinct_in_batch < 0.2 and is_harmed:
            what = f"only {percent(seen.distinct_in_batch)} of the rows of a batch differ from each other"
        else:
            continue
        yield Finding(
            f"The same samples are repeated: {what}.",
            "Check that __getitem__ uses its index, and that it returns a new array and not one buffer that it reuses.",
            seen.step,
            seen.model,
            "warning" if is_harmed else "note",
        )


@rule(
    order=113,
    family=base.DATA,
    explains=base.DAMAGE | _POOR_FIT | {"order_never_changes", "learning_rate_too_high"},
    charts=[measures.PURE_BATCHES, charts.LOSS],
)
def batches_sorted_by_label(record: Record) -> Iterator[Finding]:
    """Most batches hold a single class, which the classes' shares do not explain."""
    progress = progress_of(record)
    for seen in record.sketches(LabelSketchEvent):
        is_sorted = seen.pure_batches >= 0.5 if seen.majority <= 0.8 else seen.pure_batches >= 0.9
        if is_sorted and seen.classes > 1 and seen.majority <= 0.95 and not progress.is_contested:
            yield Finding(
                f"The training data is sorted by label and not shuffled: {percent(seen.pure_batches)} of the sampled "
                f"batches hold just one of {seen.classes} classes, so the model forgets each class as the next comes.",
                "Shuffle the training data at each epoch: shuffle=True, or a shuffle buffer as large as the data.",
                seen.step,
                seen.model,
            )


@rule(order=114, family=base.DATA, charts=[measures.EPOCH_ORDERS, charts.LOSS])
def order_never_changes(record: Record) -> Iterator[Finding]:
    """Every epoch has the same order. That is a warning if the loader is meant to shuffle."""
    for event in record.events(FixedOrderEvent)[-1:]:
        if not event.shuffles:
            fix = "Give the training loader shuffle=True, unless the order matters."
        elif event.sampler == "DistributedSampler":
            fix = "Call sampler.set_epoch(epoch) before each epoch."
        else:
            fix = "Seed the generator once, before the first epoch, and not again inside the loop."
        yield Finding(
            f"The order of the data never changes: at least {event.epochs} epochs in a row began with the same samples"
            f"{f', although {event.sampler} is meant to shuffle them' * event.shuffles}.",
            fix,
            event.step,
            event.sampler,
            "warning" if event.shuffles else "note",
        )
