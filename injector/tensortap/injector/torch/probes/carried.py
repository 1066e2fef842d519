"""Gradients that one update used and that nothing cleared before the next: a missing `zero_grad`."""

from __future__ import annotations

from tensortap.injector.recording.recorder import Recorder
from tensortap.injector.torch.optimizers import Lane
from tensortap.injector.torch.probes.looks import MOST_NAMES, any_nonzero, may_wait


class _Watch:
    """The gradients of one optimizer, from one of its updates to the next.

    Attributes:
        versions: By the parameter's index, the version of each gradient that has not been touched outside `backward`.
        by_value: Whether to make sure that those are not zero, since `grad.data.zero_()` leaves the version alone.
        added_to: Whether a backward pass has added to them.
    """

    __slots__ = ("added_to", "by_value", "lane", "versions")

    def __init__(self, lane: Lane, versions: dict[int, int], by_value: bool) -> None:
        self.lane, self.versions, self.by_value, self.added_to = lane, versions, by_value, False

    def now(self) -> dict[int, int]:
        parameters, versions = self.lane.parameters, {}
        for index in self.versions:
            if index < len(parameters) and (gradient := parameters[index].tensor.grad) is not None:
                versions[index] = gradient._version
        return versions


class CarriedGradients:
    """Watches the sentinel at every step, and all parameters after a look or a suspicion.

    Accumulation is healthy because no update comes between its passes, and a GAN because each optimizer's gradients
    are cleared at some point between its own updates.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.watched: dict[str, _Watch] = {}
        #: For each optimizer, the first step and the length of a series of updates that seemed to carry gradients.
        self._streaks: dict[str, tuple[int, int]] = {}

    def before_backward(self) -> None:
        for name, watch in tuple(self.watched.items()):
            if versions := watch.now():
                versions = {index: version for index, version in versions.items() if watch.versions[index] == version}
            if versions and watch.by_value:
                gradients = ((index, watch.lane.parameters[index].tensor.grad) for index in versions)
                versions = {n: versions[n] for n, grad in gradients if grad is not None and any_nonzero([grad])}
                watch.added_to |= not versions
                if not versions:
                    self._streaks[name] = -1, self._streaks.get(name, (0, 0))[1]
                    watch.versions = versions
                    continue
            if versions:
                watch.versions = versions
            else:
                del self.watched[name]

    def after_backward(self) -> None:
        for watch in self.watched.values():
            versions = watch.now()
            watch.added_to |= versions != watch.versions
            watch.versions = versions

    def after_update(self, lane: Lane, step: int, sentinel: int, looking: bool) -> None:
        watch, suspected = self.watched.pop(lane.name, None), False
        if watch is not None and watch.added_to and watch.lane is lane:
            suspected = self._judge(watch, step)
        elif self._streaks:
            self._streaks.pop(lane.name, None)
        parameters = lane.parameters
        if looking or suspected:
            versions = {n: grad._version for n, p in enumerate(parameters) if (grad := p.tensor.grad) is not None}
            self.watched[lane.name] = _Watch(lane, versions, suspected)
        elif 0 <= sentinel < len(parameters) and (gradient := parameters[sentinel].tensor.grad) is not None:
            self.watched[lane.name] = _Watch(lane, {sentinel: gradient._version}, False)

    def _judge(self, watch: _Watch, step: int) -> bool:
        """Returns whether the values are worth reading before the next update."""
        lane = watch.lane
        since, length = self._streaks.get(lane.name, (step, 0))
        since = step if since < 0 else since
        self._streaks[lane.name] = since, length + 1
        if watch.by_value and watch.versions:
            self._recorder.note(
                "carried_gradients",
                lane.name,
                step=since,
                optimizer=lane.name,
                parameters=[lane.parameters[index].name for index in watch.versions][:MOST_NAMES],
                count=len(watch.versions),
                total=sum(parameter.tensor.grad is not None for parameter in lane.parameters),
            )
        return may_wait(length + 1)
