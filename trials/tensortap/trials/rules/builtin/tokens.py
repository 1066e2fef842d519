"""Faults in sequences of tokens: the shift of the targets, padding, the end of a row, and the vocabulary."""

from __future__ import annotations

from collections.abc import Iterator

from tensortap.core.format.events.data import (
    InputSketchEvent,
    SameEmbeddingEvent,
    TokenSketchEvent,
)
from tensortap.core.format.events.wiring import (
    LooksAheadEvent,
)
from tensortap.trials.analysis.progress import progress_of
from tensortap.trials.analysis.record import Record
from tensortap.trials.analysis.stored import events_of
from tensortap.trials.rules import charts, measures
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import as_layer, listed, percent


@rule(order=47, family=base.DATA, explains={"sees_future_tokens", "overfitting"}, charts=[measures.SHIFT, charts.LOSS])
def labels_shifted_wrongly(record: Record) -> Iterator[Finding]:
    """The targets are a copy of the inputs, but not the next token. A model that sees both ways may mean to copy."""
    looks = [event.looks_ahead for event in events_of(record.trial, LooksAheadEvent)]
    for seen in record.sketches(TokenSketchEvent):
        if seen.shift in (None, 1):
            continue
        if seen.shift > 1:
            what = f"shifted {'twice' if seen.shift == 2 else f'{seen.shift} times'}: the target at each position is "
            what += f"the token {seen.shift} places later, so the model never learns the next token"
        elif seen.shift == 0:
            what = "not shifted: the target at each position is the input there, so the model only learns to copy it"
        else:
            what = "shifted the wrong way: the target at each position is the token before it"
        is_causal = not any(looks) if looks else progress_of(record).fall > 0.9
        yield Finding(
            f"The labels are {what}.{record.course_at(seen.step)}",
            "Shift the labels by one place, once. A model that takes labels= and returns the loss usually shifts them "
            "itself: give it the input ids as they are.",
            seen.step,
            seen.model,
            "warning" if seen.shift > 1 or is_causal else "note",
        )


@rule(order=48, family=base.WIRING, explains={"overfitting"}, charts=[measures.VIEW_AHEAD, charts.LOSS])
def sees_future_tokens(record: Record) -> Iterator[Finding]:
    """A model that is trained to predict the next token can see it."""
    for event in record.events(LooksAheadEvent):
        seen = record.sketch(TokenSketchEvent)
        if event.looks_ahead and seen is not None and seen.shift == 1:
            where = f", first through {as_layer(event.layer)}" if event.layer else ""
            yield Finding(
                f"The model sees the future: its output at a position depends on the later inputs that it is to "
                f"predict{where}. The loss looks good, and generation will not.{record.course_at(event.step)}",
                "Give attention a causal mask (is_causal=True), and check the mask's sign and direction. A recurrent "
                "layer must not be bidirectional, and a convolution must be padded on the left only.",
                event.step,
                event.layer or event.model,
                "error",
            )
            return


@rule(order=116, family=base.DATA, charts=[measures.END_OF_ROW, charts.LOSS])
def end_token_never_a_target(record: Record) -> Iterator[Finding]:
    """Every row has a token at its end that the loss ignores, as when the padding token is the end token."""
    for seen in record.sketches(TokenSketchEvent):
        # Padding is most often token 0, and the longest row has none of it.
        signs = [seen.shortest_end == 1, seen.ignored_end != 0, not seen.has_terminator]
        if seen.ignored_end is not None and sum(signs) >= 2:
            yield Finding(
                f"The end-of-sequence token seems never to be a target: token {seen.ignored_end} follows each row, and "
                "the loss ignores it as if it were padding. The model will not learn to stop.",
                "Use a padding token that is not the end token, or mask the labels by the attention mask and not by "
                "the token's id.",
                seen.step,
                seen.model,
            )


@rule(order=117, family=base.DATA, charts=[measures.PADDING, charts.LOSS])
def padding_in_loss(record: Record) -> Iterator[Finding]:
    """Much of the loss is spent on predicting padding."""
    for seen in record.sketches(TokenSketchEvent):
        if seen.padding_targets >= 0.15:
            yield Finding(
                f"Padding is not masked in the loss: {percent(seen.padding_targets)} of the targets are token "
                f"{seen.padding} filling up a row. It is easy to predict, so the loss looks better than it is.",
                f"Set those labels to -100, or give the loss ignore_index={seen.padding}.",
                seen.step,
                seen.model,
                "warning" if seen.padding_targets >= 0.25 else "note",
            )


@rule(order=118, family=base.DATA, explains={"overfitting"}, charts=[measures.SAME_ROWS, charts.LOSS])
def tokens_share_an_embedding(record: Record) -> Iterator[Finding]:
    """Different tokens have the same row in an embedding that is not trained."""
    for event in record.events(SameEmbeddingEvent):
        if not event.is_trained:
            yield Finding(
                f"{event.count} tokens of the inputs can never be told apart: tokens "
                f"{listed(list(map(str, event.tokens)), event.count)} have the same row in {event.parameter}, "
                "which is frozen.",
                "Train the embedding, or at least the rows of new tokens, or give each of them its own initial values.",
                event.step,
                event.parameter,
            )


@rule(order=225, family=base.DATA, explains={"overfitting"}, charts=[measures.COMMONEST_TOKEN, charts.LOSS])
def inputs_are_mostly_one_token(record: Record) -> Iterator[Finding]:
    """One token makes up most of the inputs, as the unknown token does with a wrong vocabulary, in a poor run."""
    progress = progress_of(record)
    for seen in record.sketches(TokenSketchEvent):
        inputs = record.sketch(InputSketchEvent, seen.model)
        is_text = inputs is not None and inputs.features >= 4 and seen.distinct != 2
        if (
            is_text
            and seen.commonest_share >= (0.4 if seen.distinct > 4 else 0.6)
            and (progress.went_badly or progress.fall < 0.5)
        ):
            yield Finding(
                f"Token {seen.commonest} is {percent(seen.commonest_share)} of the inputs, not counting the padding "
                f"of rows. It may be the unknown token.{record.course_at(seen.step)}",
                "Check that the vocabulary was built from this text, with the same case and the same splitting.",
                seen.step,
                seen.model,
                "warning" if progress.went_badly or seen.commonest else "note",
            )
