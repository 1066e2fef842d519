import math

import numpy as np
import pytest

from tensortap.trials import create_trial
from tensortap.trials.report import heat, packing, report, tensors
from tests.report.support import Content, points, record_norms


def noise(steps, count):
    return np.random.default_rng(0).uniform(1, 2, (steps, count))


def test_spikes_dips_and_nans_of_one_step_survive_and_more_steps_add_no_size(tmp_path):
    sizes = {}
    for steps in (4000, 40_000):
        losses, norms = noise(steps, 1)[:, 0], noise(steps, 4)
        losses[[1234, 2345, 3456]] = 900, -7, np.inf
        norms[777, 0], norms[1888, 1], norms[2999, 2] = 5000, 1e-6, np.nan
        record_norms(tmp_path / str(steps), losses, norms)
        page = Content.of(tmp_path / str(steps))
        sizes[steps] = len(page.json)
    loss = points(page.charts("Loss")[-1]["lines"][0])
    assert [loss[step] for step in (1234, 2345, 3456)] == [900, -7, math.inf]
    assert (page.curve("gradient/layer0", "l2")[777], page.curve("gradient/layer1", "l2")[1888]) == (5000, 1e-6)
    assert math.isnan(page.curve("gradient/layer2", "l2")[2999])
    assert page.tensors["gradient/layer2"]["not_finite_at"] == 2999
    norms = page.charts("Gradient norm")[-1]
    cells = dict(zip([label for label, _ in norms["rows"]], np.array(norms["cells"], float), strict=True))
    assert list(cells) == ["layer3", "layer2", "layer1", "layer0"]
    for label, step, value in (("layer0", 777, 5000), ("layer1", 1888, 1e-6), ("layer2", 2999, math.inf)):
        (column,) = np.flatnonzero((cells[label] < 1) | (cells[label] > 2))
        assert (cells[label][column], norms["firsts"][column] <= step <= norms["lasts"][column]) == (value, True)
    assert sizes[40_000] < 1.25 * sizes[4000]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    norms = noise(300, 60)
    norms[123, 58] = 5000
    record_norms(folder := tmp_path_factory.mktemp("wide"), noise(300, 1)[:, 0], norms)
    return folder


def test_tensors_share_a_number_of_points_and_layers_share_rows(wide, monkeypatch):
    monkeypatch.setattr(tensors, "_POINTS", 5000)
    monkeypatch.setattr(tensors, "MOST_LISTED", 50)
    monkeypatch.setattr(heat, "_MOST_ROWS", 20)
    page = Content.of(wide)
    lines = [line for tensor in page.tensors.values() for _, some in tensor["curves"] for line in some]
    assert (len(page.tensors), page.data["total"]) == (50, 61)
    assert sum(len(line["values"]) - 2 for line in lines) <= 5000
    norms = page.charts("Gradient norm")[-1]
    assert (len(norms["rows"]), norms["rows"][0]) == (20, ["layer59 to layer57", "gradient/layer58"])
    assert max(norms["cells"][0]) == 5000


def test_a_report_that_would_be_too_large_is_thinned_until_it_fits(wide, monkeypatch):
    whole = len(report(create_trial(wide)).html)
    assert packing.MOST_BYTES < 10e6
    monkeypatch.setattr(packing, "MOST_BYTES", whole - 300_000)
    page = Content.of(wide)
    assert len(page.html) <= whole - 300_000
    assert page.curve("gradient/layer58", "l2")[123] == 5000
