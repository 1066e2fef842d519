"""A trial at a prompt and in a real Jupyter kernel."""

import shutil
from xml.etree import ElementTree

from jupyter_client.manager import KernelManager

from tensortap.core.kinds import Kind, TensorInfo
from tensortap.trials import create_trial
from tests.diff.trials import record
from tests.support.recording import record_sample


def test_repr_tells_what_there_is(tmp_path):
    record_sample(tmp_path, reductions="mean")
    trial = create_trial(tmp_path)
    assert repr(trial) == f"<Trial '{tmp_path}': completed, 6 train, 2 eval steps, 4 tensors>"
    expected = "<Tensor 'gradient/Net_fc.weight': gradient, float32 [3, 4], statistics at 6 train steps>"
    assert repr(trial.tensor("gradient/Net_fc.weight")) == expected


def test_a_trial_that_is_gone_still_shows(tmp_path):
    trial = create_trial(record(tmp_path / "gone", steps=1))
    shutil.rmtree(trial.path)
    assert "unreadable: There is no trial" in repr(trial)
    assert trial._repr_html_() is None


def test_the_summary_has_names_as_text(tmp_path):
    name = "<img src=x onerror=alert(1)> & $a$"
    trial = create_trial(record(tmp_path / "<b>", lambda _, step, value: 3 - step, 3, [TensorInfo(name, Kind.LOSS)]))
    page = ElementTree.fromstring(trial._repr_html_())
    rows = [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")]
    assert rows[:2] == [["trial", trial.path], ["status", "completed"]]
    assert [name, "train", "3", "1", "1", ""] in rows
    assert not {"img", "b"} & {element.tag for element in page.iter()}


def test_a_notebook_shows_the_summary_and_each_plot_once(tmp_path, monkeypatch):
    record_sample(tmp_path / "trial")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    kernel = KernelManager(connection_file=str(tmp_path / "kernel.json"))
    kernel.start_kernel(cwd=str(tmp_path))
    client = kernel.client()

    def shown(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return [kind for one in messages for kind in one["content"].get("data", ()) if kind != "text/plain"]

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        assert shown("from tensortap.trials import create_trial\ntrial = create_trial('trial')\ntrial") == ["text/html"]
        for cell in ("trial.plot()", "figure = trial.plot('loss')", "figure", "trial.tensor('loss').plot()"):
            assert shown(cell) == ["image/png"], cell
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
