import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from tensortap.core.format.keys import new_token
from tensortap.core.format.segment import Shard
from tensortap.core.modes import ModeKeys
from tensortap.injector.recording import gpu
from tensortap.trials import Finding, create_trial
from tensortap.trials.analysis import tensor_series
from tensortap.trials.report.charts import Chart
from tensortap.trials.report.evidence import charts_for
from tensortap.trials.report.run import Run
from tensortap.trials.rules.builtin import BUILT_IN_RULES, base
from tensortap.trials.rules.sagemaker import RULES
from tests.report.support import Content, points
from tests.support import REPOSITORY
from tests.support.recording import Recording, record_sample, weight

OLD_TRIALS = sorted(path for path in (REPOSITORY / "tests/old_trials/samples").iterdir() if path.is_dir())


def test_the_curves_and_heat_maps_are_what_the_script_saw(trained):
    page, seen = Content.of(trained / "healthy"), json.loads((trained / "healthy.json").read_text())
    (loss,), (rate,), (norms,) = map(page.charts, ("Loss", "Learning rate", "Gradient norm"))
    assert points(loss["lines"][0]) == pytest.approx(dict(enumerate(seen["losses"])), rel=1e-5)
    assert points(loss["lines"][-1]) == pytest.approx(dict(zip((49, 99), seen["evaluations"], strict=True)), rel=1e-5)
    assert set(points(rate["lines"][0]).values()) == {0.1}
    assert [label for label, _ in norms["rows"]] == ["fc1", "fc2", "head"]
    assert norms["cells"][1] == pytest.approx([seen["norms"][step] for step in norms["firsts"]], rel=0.01)
    for title in ("Update ratio", "Activation scale", "Dead units"):
        assert np.isfinite(np.array(page.charts(title)[0]["cells"], float)).all()
    assert all(page.charts(title) for title in ("Step time", "Memory"))
    assert [sum(counts) for *_, counts in page.tensors["Net_fc1.weight"]["histograms"][0][1][:2]] == [8 * 32] * 2
    for words in ("No problem found", "120 train, 4 eval", "torch", "optimizer.lr", "worker_0", "overhead_budget"):
        assert words in page.text
    assert "Training stood still" in page.text
    assert "Not recorded: GPU memory" in page.text or "GPU memory needs" in page.text


def test_dead_units_stand_beside_the_share_in_the_tensor_that_shows_them(trained):
    page = Content.of(trained / "dead")
    first = page.data["figures"][0]
    assert (first["title"], [line["label"] for line in first["lines"]]) == ("Dead units", ["fc2_input_0"])
    assert set(points(first["lines"][0]).values()) == {1.0}
    assert page.text.index("dead_units") < page.text.index("Hyperparameters")
    heat = page.charts("Dead units")[-1]
    assert set(heat["cells"][[label for label, _ in heat["rows"]].index("fc2 (input)")]) == {1.0}


def test_two_runs_open_with_where_they_part_and_are_overlaid(trained):
    page = Content.of(trained / "healthy", trained / "nan")
    assert page.text.index("The runs part at step 30.") < page.text.index("No problem") < page.text.index("non_finite")
    loss = page.charts("Loss")[-1]
    a, b = (points(next(line for line in loss["lines"] if line["run"] == run)) for run in (0, 1))
    assert (a[29] == b[29], a[30] == b[30], math.isnan(a[40]), math.isnan(b[40])) == (True, False, False, True)
    assert [(mark["step"], mark["label"]) for mark in loss["marks"]][:2] == [(30, "they part"), (40, "B: non_finite")]
    assert [heat["run"] for heat in page.charts("Update ratio") if "cells" in heat] == ["A", "B"]
    assert "No difference in the" in Content.of(trained / "healthy", trained / "healthy").text


def test_after_a_nan_tensors_give_the_verdicts_step_and_no_share_of_dead_units(trained):
    page = Content.of(trained / "nan")
    output = page.tensors["fc2_output_0"]
    assert output["not_finite_at"] > 40
    assert output["alerts"][0].startswith("The run's first NaN arose at step 40.")
    shares = page.curve("fc2_input_0", "dead_units")
    assert [math.isnan(share) for share in shares.values()] == [step >= 40 for step in shares]


def test_a_sudden_difference_in_the_loss_is_put_down_to_the_batch(trained):
    text = Content.of(trained / "healthy", trained / "nan").text.partition("Verdict\n")[2].partition("Verdict\n")[0]
    assert ("the batch of step 30" in text, "Net_fc1.weight" in text) == (True, False)


def test_every_rule_is_listed_by_its_whole_name(trained):
    lines = Content.of(trained / "healthy").text.splitlines()
    assert {rule.name for rule in BUILT_IN_RULES} <= set(lines)


def test_every_rule_about_training_gets_a_chart(trained):
    run = Run(create_trial(trained / "healthy"), 0, "")
    names = {rule.name for rule in (*BUILT_IN_RULES, *RULES) if getattr(rule, "family", "") != base.SPEED}
    names -= {"nothing_captured", "incomplete_record", "slow_start"}
    for name in (*names, "a_rule_of_my_own"):
        for step, where in ((None, ""), (2, "fc1 -> fc2"), (77, "Net_fc2.weight, Net_fc2.bias and 2 more")):
            charts = charts_for(run, Finding("", step=step, where=where, rule=name))
            assert 1 <= len(charts) <= 2, name
            lines = [chart for chart in charts if isinstance(chart, Chart)]
            assert all([mark.step for mark in chart.marks] == [step] * (step is not None) for chart in lines)
    own, _ = charts_for(run, Finding("", where="Net_fc2.bias", rule="a_rule_of_my_own"))
    assert [line.label for line in own.lines] == ["Net_fc2.bias", "gradient/Net_fc2.bias"]


@pytest.mark.parametrize(
    "path", [*OLD_TRIALS, REPOSITORY / "tests/trials/samples/format-1"], ids=lambda path: path.name
)
def test_older_trials_show_what_they_have_and_say_what_they_lack(path):
    page, trial = Content.of(path), create_trial(path)
    assert sorted(page.tensors) == trial.tensor_names()
    assert "CPU, Memory, GPU memory, Recording's overhead. Trials of smdebug, of older versions" in page.text
    compared = 0
    for name, tensor in page.tensors.items():
        if "mean" in dict(tensor["curves"]) and tensor["axis"] == "step":
            mode = ModeKeys.TRAIN if trial.step_count(ModeKeys.TRAIN) else ModeKeys.GLOBAL
            expected = dict(zip(*trial.tensor(name).series("mean", mode), strict=True))
            assert page.curve(name, "mean") == pytest.approx(expected, rel=1e-5, nan_ok=True)
            compared += 1
    assert compared


def test_full_tensors_give_statistics_and_histograms_and_only_some_are_read(tmp_path, monkeypatch):
    record_sample(tmp_path)
    page = Content.of(tmp_path)
    assert page.curve("Net_fc.weight", "l2") == pytest.approx(
        {n: np.linalg.norm(weight(n)) for n in range(6)}, rel=1e-5
    )
    step, low, high, counts = page.tensors["Net_fc.weight"]["histograms"][0][1][-1]
    assert (step, low, high, counts) == (5, -5, 61, np.histogram(weight(5), 32)[0].tolist())
    assert (page.tensors["input"]["axis"], page.curve("input", "min")) == ("EVAL step", {0: 1, 1: 3})
    assert page.curve("loss", "value", 1) == {1: 11, 3: 13}
    assert page.tensors["Net_fc.weight"]["notes"] == []
    monkeypatch.setattr(tensor_series, "_MOST_READS", 1)
    record_sample(tmp_path, health_record=False)
    page = Content.of(tmp_path)
    assert list(page.curve("Net_fc.weight", "l2")) == [0, 2, 5]
    assert "would not show" in page.tensors["Net_fc.weight"]["notes"][0]


def test_each_worker_has_its_loss_and_memory_and_shards_are_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu.Gpu, "read", lambda self: (3e6, 8e6, 0.5))
    token, whole = new_token(), weight(0)[:2]
    for rank in range(2):
        recording = Recording(tmp_path, rank, 2, token, reductions="l2", include_workers="all")
        for _ in range(3):
            recording.step({"loss": 1.0 + rank, "w": (whole[rank : rank + 1], Shard((2, 4), (rank, 0)))})
        recording.close()
    page = Content.of(tmp_path)
    (memory,), (on_gpu,) = page.charts("Memory"), page.charts("GPU memory")
    assert {line["label"]: points(line)[0] for line in page.charts("Loss")[-1]["lines"]} == {
        "worker_0": 1,
        "worker_1": 2,
    }
    assert [line["label"] for line in memory["lines"]] == ["worker_0", "worker_1"]
    assert [max(line["values"]) for line in on_gpu["lines"]] == [3, 3, 8]
    assert page.curve("w", "l2")[2] == pytest.approx(np.linalg.norm(whole), rel=1e-5)


def test_step_times_leave_out_evaluation(tmp_path, monkeypatch):
    from tensortap.injector.recording import recorder

    times = iter([0.0, 0.1, 50.0, 60.0, 60.3, 70.0, 80.0, 80.2])
    monkeypatch.setattr(recorder, "time", SimpleNamespace(time=lambda: 1e9 + next(times), perf_counter=float))
    record_sample(tmp_path)
    assert points(Content.of(tmp_path).charts("Step time")[0]["lines"][0]) == pytest.approx({1: 100, 3: 300, 5: 200})


def test_running_failed_and_empty_trials(tmp_path):
    recording = Recording(tmp_path / "job")
    recording.step({"loss": 2.0, "empty": np.ones(0), "wild": np.array([np.inf, 1.0])})
    recording.recorder.flush(upload=False)
    running = Content.of(tmp_path / "job")
    assert ("running" in running.text, running.curve("loss", "value")) == (True, {0: 2})
    assert [running.tensors[name]["not_finite_at"] for name in ("loss", "empty", "wild")] == [None, None, 0]
    recording.recorder.close("failed", "ValueError: the data ran out")
    assert "ValueError: the data ran out" in Content.of(tmp_path / "job").text
    Recording(tmp_path / "empty").close()
    for page in (Content.of(tmp_path / "empty"), Content.of(tmp_path / "job", tmp_path / "empty")):
        assert "No verdict" in page.text
        assert "The script imported no supported framework." in page.text


def test_a_damaged_column_is_a_gap_and_the_rest_is_shown(tmp_path):
    recording = Recording(tmp_path, reductions="max")
    recording.step({"loss": 2.0, "w": np.array([1234.5, 0.0])})
    recording.close()
    (segment,) = (tmp_path / "index").glob("*.safetensors")
    segment.write_bytes(segment.read_bytes().replace(np.float64(1234.5).tobytes(), np.float64(1234.25).tobytes()))
    page = Content.of(tmp_path)
    assert page.curve("loss", "value") == {0: 2}
    assert "w fails its checksum" in page.text.partition("Gaps")[2]


def test_credentials_stay_out_even_if_the_trial_holds_them(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_TOKEN", "from-the-environment")
    for name in "ab":
        recording = Recording(tmp_path / name)
        recording.recorder.gap("Data", "It failed with from-the-environment.")
        recording.step({"loss": 1.0, "https://me:in-a-name@example.invalid/w": np.ones(2)})
        recording.close()
        (marker,) = (tmp_path / name / "index").glob("*.start.json")
        given = {"lr": 0.25, "wandb_api_key": f"by-its-name-{name}", "nested": {"password": f"deep-down-{name}"}}
        marker.write_text(json.dumps({**json.loads(marker.read_text()), "hyperparameters": given}))
    page = Content.of(tmp_path / "a", tmp_path / "b")
    assert all(words in page.text for words in ("wandb_api_key", "0.25", "It failed with [redacted]"))
    for secret in ("from-the-environment", "in-a-name", "by-its-name", "deep-down"):
        assert secret not in page.html.decode() + page.json
