"""`tensortap ls` and `tensortap show`, on trials that `tensortap run` made."""

from __future__ import annotations

import json
import math
import os
import shutil
from pathlib import Path

import pytest

from tensortap.core.stores import open_store
from tests.support.cli import tensortap, tensortap_json, write_script

ODD = "[red]:fire:[/x]"
LOSS = "MSELoss_output_0"


@pytest.fixture(scope="module")
def runs(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """`nan` goes non-finite at step 4, and `deep/empty` trains nothing."""
    folder = tmp_path_factory.mktemp("runs")
    write_script(
        folder / "train.py",
        f"""
        import collections, json, torch

        model = torch.nn.Sequential(collections.OrderedDict([({ODD!r}, torch.nn.Linear(3, 2))]))
        criterion, optimizer, seen = torch.nn.MSELoss(), torch.optim.SGD(model.parameters(), lr=0.1), []
        for step in range(50):
            optimizer.zero_grad()
            loss = criterion(model(torch.ones(4, 3)), torch.full((4, 2), float("nan") if step == 4 else 1.0))
            loss.backward()
            seen.append([loss.item(), model[0].weight.mean().item()])
            optimizer.step()
        json.dump(seen, open("seen.json", "w"))
        """,
    )
    tensortap("run", "--out", "nan", "train.py", cwd=folder)
    tensortap("run", "--out", "deep/empty", write_script(folder / "idle.py", ""), cwd=folder)
    return folder


@pytest.fixture
def seen(runs: Path) -> list[list[float]]:
    return json.loads((runs / "seen.json").read_text())


def test_ls_lists_the_tensors_under_their_own_names(runs: Path) -> None:
    tensors = {facts["name"]: facts for facts in tensortap_json("ls", runs / "nan")["tensors"]}
    weight = tensors[f"Sequential_{ODD}.weight"]
    assert (weight["kind"], weight["dtype"], weight["shape"]) == ("weight", "float32", [2, 3])
    assert tensors[LOSS]["saved_steps"] == {"train": 50}
    table = tensortap("ls", runs / "nan").stdout
    assert all(name in table for name in tensors)


def test_ls_lists_the_trials_below_a_folder_or_a_prefix(runs: Path, s3_bucket: str) -> None:
    for key in open_store(runs).list(""):
        open_store(s3_bucket).put_file(key, str(runs / key))
    for root in (runs, s3_bucket):
        found = [(one["path"], one["status"], one["steps"]) for one in tensortap_json("ls", root)["trials"]]
        assert found == [(f"{root}/deep/empty", "completed", {}), (f"{root}/nan", "completed", {"train": 50})]


def test_a_damaged_trial_does_not_hide_the_others(runs: Path, tmp_path: Path) -> None:
    for name in ("good", "newer"):
        shutil.copytree(runs / "deep/empty", tmp_path / name)
    for marker in (tmp_path / "newer").rglob("*.json"):
        marker.write_text('{"format": 999}')
    assert [one["status"] for one in tensortap_json("ls", tmp_path)["trials"]] == ["completed", "unreadable"]


def test_show_summarises_a_trial(runs: Path, seen: list[list[float]]) -> None:
    summary = tensortap_json("show", runs / "nan")
    loss = next(one for one in summary["losses"] if one["name"] == LOSS)
    assert (loss["first"], loss["last"], loss["first_non_finite_step"]) == (seen[0][0], "NaN", 4)
    assert "50 train" in tensortap("show", runs / "nan").stdout


def test_show_gives_a_tensors_statistics_by_step(runs: Path, seen: list[list[float]]) -> None:
    losses = tensortap_json("show", runs / "nan", LOSS)
    assert losses["steps"] == list(range(50))
    assert losses["series"]["value"] == ["NaN" if math.isnan(loss) else loss for loss, _ in seen]
    weights = tensortap_json("show", runs / "nan", f"Sequential_{ODD}.weight")
    assert weights["steps"][0] == 0
    assert weights["series"]["mean"][0] == pytest.approx(seen[0][1], abs=1e-6)
    assert len(tensortap("show", runs / "nan", LOSS).stdout.splitlines()) == 2 + 40
    assert len(tensortap("show", runs / "nan", LOSS, "--all").stdout.splitlines()) == 2 + 50


def test_a_narrow_terminal_gets_whole_numbers(runs: Path, seen: list[list[float]]) -> None:
    narrow = {**os.environ, "FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "60"}
    output = tensortap("show", runs / "nan", f"Sequential_{ODD}.weight", "--statistic", "mean", env=narrow).stdout
    assert f"{seen[0][1]:.5g}"[:-1] in output
    output = tensortap("show", runs / "nan", f"Sequential_{ODD}.weight", env=narrow).stdout
    assert max(len(line) for line in output.splitlines() if "\x1b" not in line) <= 60
    assert all(name in output for name in ("zero_count", "nan_count", "update_ratio"))


@pytest.mark.parametrize("command", ["ls", "show"])
def test_an_empty_trial_never_looks_healthy(runs: Path, command: str) -> None:
    assert "Nothing captured" in tensortap(command, runs / "deep/empty").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ls", "absent"], "no trial at or below"),
        (["show", "absent"], "absent"),
        (["show", "nan", "MSEloss_output"], f"Did you mean '{LOSS}'"),
        (["show", "nan", LOSS, "--mode", "test"], "Use train, eval"),
        (["show", "nan", LOSS, "--worker", "nobody"], "nobody"),
        (["show", "nan", LOSS, "--statistic", "meen"], "meen"),
    ],
)
def test_bad_usage_is_one_message(runs: Path, arguments: list[str], message: str) -> None:
    result = tensortap(*arguments, code=2, cwd=runs)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
