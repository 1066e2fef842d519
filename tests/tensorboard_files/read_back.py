"""Prints, as JSON, what TensorBoard's own reader finds below each of the folders in a folder."""

import json
import os
import sys

sys.modules["tensorflow"] = None  # TensorBoard then reads by itself, and starts much sooner

from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer  # noqa: E402


def read(folder):
    events = EventMultiplexer(size_guidance={"scalars": 0, "histograms": 0}).AddRunsFromDirectory(folder).Reload()
    return {
        run: {
            **{tag: [[e.step, e.value, e.wall_time] for e in events.Scalars(run, tag)] for tag in tags["scalars"]},
            **{
                tag: [[e.step, vars(e.histogram_value), e.wall_time] for e in events.Histograms(run, tag)]
                for tag in tags["histograms"]
            },
        }
        for run, tags in events.Runs().items()
    }


print(json.dumps({name: read(os.path.join(sys.argv[1], name)) for name in os.listdir(sys.argv[1])}))
