import numpy as np
import pytest

from tensortap.core.errors import TensorUnavailable
from tests.pytorch.running import HEALTH, SCRIPTS

SCRIPT, BAD = SCRIPTS / "nans.py", 37


@pytest.mark.parametrize(
    ("case", "step", "stage", "layer"),
    [
        ("in_the_batch", BAD, "input", ""),
        ("in_the_labels", BAD, "input", ""),
        ("in_a_layer", BAD, "forward", "1.3"),
        ("in_a_micro_batch", BAD, "forward", "1.3"),
        ("in_a_compiled_layer", BAD, "forward", "1.3"),
        ("in_a_layer_with_a_counter", BAD, "forward", "1.3"),
        ("between_layers", BAD, "forward", "1.3"),
        ("after_a_mask", BAD, "forward", "1.3.2"),
        ("in_a_layers_backward", BAD, "backward", "1.3"),
        ("in_a_micro_batchs_backward", BAD, "backward", "1.3"),
        ("in_the_loss", BAD, "loss", ""),
        ("in_the_losss_backward", BAD, "loss", ""),
        ("in_the_update", BAD, "update", "0"),
        ("in_a_large_models_update", BAD, "update", "0"),
        ("half_precision_adam", 0, "update", "0"),
    ],
)
def test_the_step_and_the_place_are_exact_and_the_replay_leaves_no_trace(forked, case, step, stage, layer):
    plain, watched = forked(SCRIPT, case), forked(SCRIPT, case, config=HEALTH)
    assert watched.stdout == plain.stdout
    incident = watched.trial.incident()
    assert (incident.step, incident.stage, incident.layer, incident.exact) == (step, stage, layer, True)
    assert len(watched.trial.events("incident")) == len(watched.said) == 1


def test_masks_are_no_incident(forked):
    run = forked(SCRIPT, "only_a_mask", config=HEALTH)
    assert (run.trial.incident(), run.said) == (None, [])


@pytest.mark.parametrize("case", ["in_a_micro_batch", "in_the_update"])
def test_the_saved_incident_reproduces_the_step(forked, case):
    run = forked(SCRIPT, case, config={"CollectionConfigurations": [{"CollectionName": "losses"}]})
    incident, truth = run.trial.incident(), run.truth()
    np.testing.assert_array_equal(incident.args()[0], truth["x", "TRAIN", 0])
    np.testing.assert_array_equal(incident.weights()["2.weight"], truth["before_2.weight", "TRAIN", 0])
    assert incident.labels()["target"].shape == (8,)
    assert [step for step, _ in incident.facts["recent_losses"]][-1] == BAD
    again = forked.source(f"""
        import nans
        from tensortap.trials import create_trial
        incident = create_trial({str(run.folder / "trial")!r}).incident()
        model = nans.build(nans.Trap(torch.log))
        model[1][3].armed = {case == "in_a_micro_batch"}
        model.load_state_dict({{name: torch.from_numpy(value) for name, value in incident.weights().items()}})
        torch.set_rng_state(torch.from_numpy(incident.rng_state()["torch"]))
        np.save("output.npy", model(*map(torch.from_numpy, incident.args())).detach())
    """)
    np.testing.assert_array_equal(np.load(again.folder / "output.npy"), truth["output", "TRAIN", 0])


def test_without_a_replay_the_model_runs_no_more_often_and_the_gradients_say_what_they_can(forked):
    run = forked(SCRIPT, "in_a_layers_backward", config={"HookParameters": {"nan_replay": False}})
    incident = run.trial.incident()
    assert (incident.step, incident.stage, incident.layer, incident.exact) == (BAD, "backward", "1.1", False)
    assert "nan_replay" in incident.facts["no_replay"]


def test_raw_batches_can_be_kept_out(forked):
    run = forked(SCRIPT, "in_a_layer", config={"HookParameters": {"save_incident_batch": False}})
    with pytest.raises(TensorUnavailable, match="save_incident_batch"):
        run.trial.incident().args()
    stored = b"".join(path.read_bytes() for path in (run.folder / "trial").rglob("*.safetensors"))
    assert run.truth()["before_0.weight", "TRAIN", 0].tobytes() in stored
    assert run.truth()["x", "TRAIN", 0].tobytes() not in stored


def test_a_script_that_raises_on_a_bad_loss_is_still_explained(forked):
    run = forked.source(
        """
        import nans
        model = nans.build(nans.Trap(torch.log))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(20):
            model[1][3].armed = step == 11
            x, y = batch()
            loss = nn.CrossEntropyLoss()(model(x), y)
            assert loss.isfinite()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        """,
        config=HEALTH,
        code=1,
    )
    incident = run.trial.incident()
    assert (incident.step, incident.stage, incident.layer, run.trial.status) == (11, "forward", "1.3", "failed")
