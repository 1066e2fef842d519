"""`tensortap compare`, and the outcome that `tensortap show` gives."""

import json
import os
import shutil
import sys

import boto3
import numpy as np
import pytest

from tensortap.core.errors import ConfigError, TrialNotFound
from tensortap.core.kinds import Kind, TensorInfo
from tensortap.core.modes import ModeKeys
from tensortap.core.stores import open_store
from tensortap.trials import compare, create_trial, diagnose
from tensortap.trials.sweep.settings import differing
from tests.report.support import Content, points
from tests.support.cli import tensortap, tensortap_json
from tests.support.recording import NumpyOps, Recording

#: Each run's arguments, the two losses of its last evaluation, and its accuracy. `lucky` has the lowest last batch.
RUNS = {
    "lucky": ("--lr 0.1 --epochs 3", (0.9, 0.1), 0.70),
    "best": ("--lr=1e-2 --epochs 3", (0.3, 0.3), 0.80),
    "slow": ("--epochs 3 --lr 0.001 --amp", (0.4, 0.4), 0.95),
    "diverged": ("--lr 10 --epochs 3", (np.nan, np.nan), 0.10),
}


def record_run(folder, arguments, evaluated, accuracy):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", *arguments.split()])
        recorder = Recording(folder).recorder
        steps = [(ModeKeys.TRAIN, 2 - step / 40) for step in range(60)]
        steps[30:30] = [(ModeKeys.EVAL, 1.5)] * 2
        for number, (mode, loss) in enumerate([*steps, *((ModeKeys.EVAL, loss) for loss in evaluated)]):
            values = {TensorInfo("loss", Kind.LOSS, objective=True): loss}
            if number in (29, 61):
                logged = {"val_accuracy": accuracy * number / 61, "val_error": 1 - accuracy, "epoch": 1.0}
                values |= {TensorInfo(f"scalar/{name}", Kind.METRIC): value for name, value in logged.items()}
            step = recorder.begin(mode, NumpyOps())
            for info, value in values.items():
                step.readings.add_scalar(recorder.selection.slot(info), [value], "float64")
            recorder.commit(step, NumpyOps())
        recorder.close("completed")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for name, run in RUNS.items():
        record_run(folder / name / "debug-output", *run)
    return folder


def names(result):
    return [row.name for row in result.rows]


def test_the_best_mean_of_the_last_evaluation_comes_first(sweep):
    trials = tensortap_json("compare", sweep)["trials"]
    assert [one["path"] for one in trials] == [
        f"{sweep}/{n}/debug-output" for n in ("best", "slow", "lucky", "diverged")
    ]
    assert [one["eval_loss"] for one in trials] == [pytest.approx(0.3), pytest.approx(0.4), pytest.approx(0.5), "NaN"]
    assert [one["settings"] for one in trials[:2]] == [{"lr": 0.01, "amp": None}, {"lr": 0.001, "amp": True}]
    assert trials[0]["loss"] == pytest.approx(np.mean([2 - step / 40 for step in range(54, 60)]))
    assert trials[0]["metrics"] == pytest.approx({"val_accuracy": 0.8, "val_error": 0.2, "epoch": 1})
    assert (trials[0]["steps"], trials[0]["verdict"], trials[0]["step_time"] > 0) == (60, "ok", True)


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ({"by": "val_accuracy"}, "slow"),
        ({"by": "scalar/val_error"}, "slow"),
        ({"by": "ACC"}, "slow"),
        ({"by": "acc", "ascending": True}, "diverged"),
        ({"by": "--lr"}, "slow"),
        ({"ascending": False}, "lucky"),
    ],
)
def test_another_ranking_goes_the_way_that_its_name_tells(sweep, options, first):
    assert names(compare(sweep, **options))[0] == first


def test_bad_input_names_its_cause(sweep):
    with pytest.raises(ConfigError, match="Did you mean 'val_accuracy'"):
        compare(sweep, by="val_acuracy")
    with pytest.raises(ConfigError, match="is part of eval_loss, val_accuracy and val_error"):
        compare(sweep, by="val")
    with pytest.raises(TrialNotFound, match="absent"):
        compare(sweep, sweep / "absent")
    assert "put --out before it" in tensortap("compare", sweep, "page.html", code=2).stderr


def test_the_table_the_frame_and_the_page_agree(sweep, tmp_path):
    header, best, *_ = tensortap("compare", sweep, "--out", tmp_path / "page.html").stdout.splitlines()
    shown = dict(zip(header.split(), best.split(), strict=False))
    assert shown.items() >= {"trial": "best", "lr": "0.01", "eval_loss": "0.3", "val_accuracy": "0.8"}.items()
    assert not {"epochs", "epoch"} & shown.keys()
    result = compare([sweep, sweep / "best"])
    assert repr(result).splitlines()[:2] == [header, best]
    frame = result.to_pandas().set_index("name")
    assert frame.loc["slow", ["lr", "eval_loss", "val_accuracy"]].tolist() == pytest.approx([0.001, 0.4, 0.95])
    page = Content((tmp_path / "page.html").read_bytes())
    (chart,) = page.charts("Evaluation loss")
    assert [line["label"] for line in chart["lines"]] == list(frame.index)
    assert points(chart["lines"][2]) == {29: 1.5, 59: 0.5}
    assert points(page.charts("val_accuracy")[0]["lines"][1])[59] == 0.95


def test_a_damaged_or_empty_trial_hides_no_other_and_names_stay_text(sweep, tmp_path):
    for name in ("<img src=x>\x1b[2J", "newer"):
        shutil.copytree(sweep / "best/debug-output", tmp_path / name)
    for marker in (tmp_path / "newer").rglob("*.json"):
        marker.write_text('{"format": 999}')
    Recording(tmp_path / "empty").close()
    result = compare(tmp_path)
    assert [row.verdict for row in result.rows] == ["ok", "no training", "unreadable"]
    assert "newer cannot be read" in repr(result)
    assert ("\x1b" in repr(result), "<img" in result._repr_html_()) == (False, False)


def test_a_sweep_on_s3_is_read_through_one_session(sweep, s3_bucket, monkeypatch):
    remote = open_store(s3_bucket)
    for key in open_store(sweep).list(""):
        remote.put_file(key, str(sweep / key))
    sessions = set()
    make = boto3.session.Session.client
    monkeypatch.setattr(boto3.session.Session, "client", lambda one, *a, **k: sessions.add(one) or make(one, *a, **k))
    progress = []
    result = compare([f"{s3_bucket}/{name}/" for name in RUNS], on_progress=lambda *told: progress.append(told))
    assert repr(result) == repr(compare(sweep))
    assert (len(sessions), progress) == (1, [(done, 4) for done in range(1, 5)])


def test_a_setting_is_listed_once_and_only_if_it_differs():
    def run(rate, seed, workers, optimizer):
        sections = {"argument": {"--learning-rate": rate, "--seed": str(seed), "--steps": str(9 * seed), "--n": "1e3"}}
        sections["optimizer"] = {"lr": float(np.float32(rate)), **optimizer}
        return sections | {"seed": {"torch": seed}, "run": {"workers": workers, "steps": seed}}

    runs = [run("0.1", 1, 1, {"optimizer": "SGD"}), run("3e-4", 2, 2, {"optimizer": "Adam", "eps": 1e-8}), {}]
    assert differing(runs) == {
        "learning-rate": [0.1, 3e-4, None],
        "seed": [1, 2, None],
        "argument steps": [9, 18, None],
        "optimizer": ["SGD", "Adam", None],
        "run workers": [1, 2, None],
    }


def test_real_runs_give_what_their_scripts_saw(trained):
    rows = compare(trained).rows
    assert [(row.name, row.verdict) for row in rows] == [
        ("healthy", "ok"),
        ("dead", "dead_units"),
        ("nan", "non_finite"),
    ]
    seen = json.loads((trained / "healthy.json").read_text())
    summary = tensortap_json("show", trained / "healthy")
    assert rows[0].results.eval_loss == summary["eval_loss"] == pytest.approx(seen["evaluations"][-1])
    assert rows[0].results.loss == summary["loss"] == pytest.approx(np.mean(seen["losses"][-12:]))


def test_show_gives_the_outcome_on_its_first_screen(trained, sweep):
    screen = tensortap("show", trained / "dead").stdout.splitlines()[:12]
    rows = {line.split()[0]: line for line in screen if line}
    assert {"loss", "evaluation", "speed", "memory", "verdict"} <= rows.keys()
    assert "1 problem found" in rows["verdict"]
    assert any("dead_units at step 0" in line for line in screen)
    assert "val_accuracy 0.8, val_error 0.2\n" in tensortap("show", sweep / "best/debug-output").stdout


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("fc2.weight", "Net_fc2.weight"),
        ("grad head.b", "gradient/Net_head.bias"),
        ("loss", "CrossEntropyLoss_output_0"),
    ],
)
def test_show_takes_part_of_a_name(trained, part, name):
    assert tensortap_json("show", trained / "healthy", part)["name"] == name


def test_show_lists_the_names_that_a_part_could_mean(trained):
    assert "Net_fc1.weight" in tensortap("show", trained / "healthy", "fc1", code=2).stderr


def test_progress_is_shown_only_on_a_terminal_and_changes_no_verdict(trained):
    told = []
    diagnosis = diagnose(trained / "dead", on_progress=lambda *progress: told.append(progress))
    count = len(create_trial(trained / "dead").with_health_record().tensor_names())
    assert (diagnosis, told) == (diagnose(trained / "dead"), [(done + 1, count) for done in range(count)])
    terminal = {**os.environ, "FORCE_COLOR": "1", "TERM": "xterm"}
    assert "100%" in tensortap("diagnose", trained / "dead", code=1, env=terminal).stderr
    assert tensortap("compare", trained).stderr == ""
