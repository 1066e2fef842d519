"""Each finding's picture holds the numbers that its rule judged, on real runs from benchmarks/diagnosis."""

import subprocess
import sys

import pytest

from tensortap.trials import create_trial
from tensortap.trials.report.evidence import charts_for
from tensortap.trials.report.pictures import bars
from tensortap.trials.report.run import Run
from tests.report.support import Content
from tests.support import REPOSITORY
from tests.support.once import once

#: For each run, its rule, a row of its picture, and that row's value. None stands for a number from the message.
CASES = {
    "two_corrupt_samples": ("loss_spike", "Rows 4, 5", None),
    "masks_of_255": ("targets_out_of_range", "Targets", "0 to 255"),
    "oversampled_before_the_split": ("evaluation_rows_in_training", "Also trained on", None),
    "classes_sorted_as_text": ("label_maps_differ", "With other class numbers", None),
    "padding_is_predicted": ("padding_in_loss", "Padding, token 0", None),
    "bidirectional_language_model": ("sees_future_tokens", "Does depend", "yes"),
    "scheduler_never_stepped": ("scheduler_misused", "Calls of its step()", "0"),
    "router_has_a_favourite": ("experts_collapse", "Expert 0", None),
}
FAILED_LAYER = "logarithm_of_a_negative_number"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    def record(folder):
        command = [sys.executable, REPOSITORY / "benchmarks/diagnosis/record.py", folder, "0", "all"]
        return subprocess.run([*command, f"/({'|'.join([*CASES, FAILED_LAYER])})$"], capture_output=True, text=True)

    return once(tmp_path_factory, "pictured", record).folder


@pytest.mark.parametrize("case", CASES)
def test_a_finding_stands_beside_what_was_measured(recorded, case):
    rule, label, value = CASES[case]
    run = Run(create_trial(recorded / case / "trial"), 0, "")
    finding = run.diagnosis.findings[0]
    (picture,) = [chart for chart in charts_for(run, finding) if hasattr(chart, "rows")]
    rows = {row[0].text: " ".join(cell.text for cell in row[1:] if cell.text) for row in picture.rows}
    assert finding.rule == rule
    assert rows[label] == value if value else rows[label] in finding.message


def test_a_failed_layer_has_the_step_of_the_verdict_and_not_that_of_its_next_sample(recorded):
    page = Content.of(recorded / FAILED_LAYER / "trial")
    output = page.tensors["middle_output_0"]
    assert output["not_finite_at"] == output["marks"][0]["step"] == 203
    assert output["alerts"][0].startswith("The run's first NaN arose in this layer at step 203.")


def test_bars_are_to_scale_on_one_axis_and_leave_out_what_was_not_measured():
    picture = bars("", {"range": (-1, 1), "unknown": float("nan"), "number": 3}, is_share=False)
    drawn = [(row[0].text, row.find(".//i").get("style"), row[2].text) for row in picture.rows]
    assert drawn == [("range", "left: 0.00%; width: 50.00%", "-1 to 1"), ("number", "left: 25.00%; width: 75.00%", "3")]
    assert not bars("", {"at fault": float("nan"), "other": 1}, is_share=False)
