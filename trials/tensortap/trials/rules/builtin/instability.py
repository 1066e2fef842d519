"""What comes before a large model's divergence: attention logits that grow, and experts that get no tokens."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from tensortap.core.format.events.wiring import AttentionLogitEvent
from tensortap.core.kinds import Kind
from tensortap.trials.analysis.record import Record
from tensortap.trials.analysis.samples import Samples
from tensortap.trials.rules import charts
from tensortap.trials.rules.builtin import base
from tensortap.trials.rules.builtin.base import rule
from tensortap.trials.rules.finding import Finding
from tensortap.trials.words import as_layer, number, percent

#: In Wortsman et al. (2023), runs worsen from about this logit, and diverge at ten times as much.
_LARGE_LOGIT = 1e3
_EXPERT = re.compile(r"(.*experts)\.(\d+)")
_FIRST_STEP = 16
_LAST_SAMPLES = 4
_LEAST_TOKENS = 128


@rule(
    order=165,
    explains=base.DAMAGE,
    explained_by={"learning_rate_too_high", "unscaled_inputs"},
    overflow="cause",
    charts=[charts.RunChart.ATTENTION_LOGIT, charts.LOSS],
)
def attention_logits_grow(record: Record) -> Iterator[Finding]:
    """The largest attention logit has grown past 1,000. Some pretrained models have such logits from the start."""
    events = record.events(AttentionLogitEvent)
    for event in events:
        if event.logit > max(_LARGE_LOGIT, 10 * events[0].logit):
            last = events[-1]
            yield Finding(
                f"Attention logits grow: the largest went from {number(events[0].logit)} at step {events[0].step} to "
                f"{number(last.logit)} at step {last.step}{f', in {as_layer(last.layer)}' * bool(last.layer)}. Each "
                "query then attends to a single key, and training tends to diverge.",
                "Normalise the queries and the keys, cap the logits, or lower the learning rate.",
                event.step,
                last.layer,
            )
            return


def _routed_tokens(record: Record) -> Iterator[tuple[str, int, Counter[str]]]:
    """For each list of experts: its name, the first of the last sampled steps, and each expert's tokens from then."""
    experts: defaultdict[str, set[str]] = defaultdict(set)
    for info in record.tensors:
        if match := _EXPERT.match(info.layer):
            experts[match[1]].add(match[2])
    tokens: defaultdict[str, dict[str, Samples]] = defaultdict(dict)
    for info in record.of_kind(Kind.LAYER_INPUT):
        if match := _EXPERT.match(info.layer):
            counts = record.samples(info.name, "count")
            width = record.shape(info.name)[-1:] or (1,)
            tokens[match[1]].setdefault(match[2], Samples(counts.steps, counts.values / max(width[0], 1)))
    for name, by_expert in tokens.items():
        steps = sorted({step for one in by_expert.values() for step in one.between(_FIRST_STEP).steps.tolist()})
        steps = steps[-_LAST_SAMPLES:]
        if len(steps) < 2:
            continue
        totals = Counter({expert: one.between(steps[0]).values.sum() for expert, one in by_expert.items()})
        totals.update(dict.fromkeys(experts[name], 0))
        yield name, steps[0], totals


def _expert_shares(record: Record, finding: Finding) -> charts.Bars:
    totals = next((totals for name, _, totals in _routed_tokens(record) if name == finding.where), Counter())
    return {f"Expert {expert}": tokens / totals.total() for expert, tokens in totals.most_common()}


@rule(
    base.LAYERS,
    order=128,
    family=base.WIRING,
    explains={"parameters_without_gradient", "zero_gradients"},
    charts=[charts.Measures("Tokens at the last sampled steps", _expert_shares, "share"), charts.LOSS],
)
def experts_collapse(record: Record) -> Iterator[Finding]:
    """At the last sampled steps, the router gives half of the layers in a list named `experts` next to no tokens."""
    for name, first_step, totals in _routed_tokens(record):
        count = len(totals)
        idle = sum(tokens < 0.05 * totals.total() / count for tokens in totals.values())
        if count > 2 and 2 * idle >= count and totals.total() >= max(_LEAST_TOKENS, 8 * count):
            busiest, most = totals.most_common(1)[0]
            yield Finding(
                f"The experts of {name} have collapsed: from step {first_step}, {idle} of {count} get next to no "
                f"tokens, and expert {busiest} gets {percent(most / totals.total())} of them.",
                "Add a load-balancing loss, or noise to the router, and check that the router gets a gradient.",
                first_step,
                name,
            )
            return
