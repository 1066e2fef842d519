"""Scripts that use a hook while injection is on."""

import json

import pytest

from smdebug import modes
from tensortap.sdk import CollectionConfig, DebuggerHookConfig, PyTorch
from tensortap.trials import create_trial
from tests.hooks.running import SCRIPTS, check

WEIGHTS = {"HookParameters": {"save_interval": 2}, "CollectionConfigurations": [{"CollectionName": "weights"}]}


def test_the_running_hook_adds_to_automatic_capture(forked):
    run = check(
        forked,
        """
        hook = smd.get_hook()
        assert hook is smd.Hook.create_from_json_file() is smd.get_hook(create_if_not_exists=True)
        assert hook.get_collection("weights").save_config.get_save_config(modes.TRAIN).save_interval == 2
        hook.save_scalar("before", 1)
        hook.register_loss(nn.MSELoss())
        hook.set_mode(modes.TRAIN)
        model = Net()
        during, after = (lambda step, name=name: hook.save_scalar(name, step) for name in ("during", "after"))
        print(train(model, 40, hook, during, after))
        assert create_trial("trial").tensor("scalar/after").steps() == list(range(40))
        with torch.no_grad():
            for step in range(2):
                hook.save_tensor("result", model.eval()(torch.ones(1, 1, 4, 4)))
                hook.save_scalar("evaluated", step)
        """,
        config=WEIGHTS,
    )
    trial = run.trial
    assert (trial.workers(), trial.gaps, trial.step_count(modes.TRAIN)) == (["worker_0"], [], 40)
    assert trial.tensor("Net_conv1.weight").steps(modes.TRAIN) == list(range(0, 40, 2))
    assert trial.tensor("cross_entropy_loss_output_0").series()[1].tolist() == json.loads(run.stdout)[::2]
    for name, mode, count in (("during", modes.TRAIN, 40), ("after", modes.TRAIN, 40), ("evaluated", modes.EVAL, 2)):
        assert [part.tolist() for part in trial.tensor(f"scalar/{name}").series(mode=mode)] == [list(range(count))] * 2
    assert (trial.tensor("scalar/before").steps(), trial.tensor("result").steps()) == ([0], [40])


def test_changes_to_the_running_hook_steer_automatic_capture_until_it_begins(forked):
    empty = {"CollectionName": "picked", "CollectionParameters": {"include_regex": ""}}
    run = check(
        forked,
        """
        hook, model = smd.get_hook(), Net()
        hook.save_scalar("before", 1)
        hook.get_collection("picked").add_module_tensors(model.relu0)
        hook.get_collection("weights").save_config = SaveConfig(save_steps=[1])
        train(model, 4)
        hook.get_collection("picked").include("conv1_output")
        """,
        config={**WEIGHTS, "CollectionConfigurations": [{"CollectionName": "weights"}, empty]},
        said=["later changes to the hook's collections had no effect"],
    )
    assert run.trial.tensor_names(collection="picked") == ["relu0_output_0"]
    assert (run.trial.tensor("relu0_output_0").steps(), run.trial.tensor("Net_conv1.weight").steps()) == (
        [0, 2],
        [0, 1],
    )


@pytest.mark.parametrize(
    "made", ["smd.Hook.create_from_json_file()", "smd.Hook('trial', save_config=SaveConfig(None, 2), save_all=True)"]
)
def test_a_registered_hook_takes_over_the_running_trial(forked, made):
    run = check(
        forked,
        f"""
        hook, model = {made}, Net()
        model(torch.ones(1, 1, 4, 4))
        hook.save_scalar("before", 1)
        hook.register_module(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            for _ in range(2):
                model(torch.ones(1, 1, 4, 4)).sum().backward()
            optimizer.step()
        """,
        config=WEIGHTS,
    )
    trial = run.trial
    assert (trial.workers(), trial.attempts, trial.status, trial.gaps) == (["worker_0"], 1, "completed", [])
    assert (trial.modes(), trial.step_count(), trial.tensor("Net_conv1.weight").steps()) == ([], 6, [0, 2, 4])
    assert trial.tensor("scalar/before").steps() == [0]
    assert not trial.has_tensor("loss_output_0")


def test_a_takeover_keeps_the_health_record_and_the_steps_before_it(forked):
    run = check(
        forked,
        """
        losses = train(model := Net(), 2)
        hook = smd.get_hook()
        hook.register_module(model)
        hook.set_mode(modes.TRAIN)
        print(losses + train(model, 3, hook))
        """,
        config={},
    )
    assert (run.trial.workers(), run.trial.gaps) == (["worker_0"], [])
    assert run.trial.tensor("cross_entropy_loss_output_0").series()[1].tolist() == json.loads(run.stdout)
    assert {0, 1, 2} <= set(run.trial.tensor("gradient/Net_conv1.weight").series("l2")[0])


def test_a_hook_for_another_folder_leaves_the_running_trial_saying_so(forked):
    run = check(
        forked,
        "every_step().register_module(model := Net())\ntrain(model, 2)",
        config=WEIGHTS,
        said=["Nothing captured. The script's own hook took over, and saves to"],
    )
    assert (run.trial.tensor_names(), create_trial(run.folder / "own").steps()) == ([], [0, 1])


def test_closing_the_running_hook_ends_the_trial(forked):
    run = check(
        forked,
        """
        train(model := Net(), 3)
        smd.get_hook().close()
        assert create_trial("trial").status == "completed"
        train(model, 3)
        """,
        config=WEIGHTS,
    )
    assert (run.trial.workers(), run.trial.step_count()) == (["worker_0"], 3)


def test_a_script_for_sagemaker_runs_in_a_job(workspace, s3_bucket):
    (workspace / "train.py").write_text(
        f"import sys; sys.path.insert(0, {str(SCRIPTS)!r})\nfrom parts import *\n"
        "hook = smd.Hook.create_from_json_file()\n"
        "hook.register_module(model := Net())\n"
        "hook.set_mode(modes.TRAIN)\n"
        "train(model, 3, hook, after=lambda step: hook.save_scalar('step', step))\n"
    )
    debug = DebuggerHookConfig(
        s3_bucket, hook_parameters={"save_interval": 2}, collection_configs=[CollectionConfig("gradients")]
    )
    estimator = PyTorch("train.py", debugger_hook_config=debug, instance_type="process")
    estimator.fit()
    trial = create_trial(estimator.latest_job_debugger_artifacts_path())
    assert (trial.status, trial.workers(), trial.gaps) == ("completed", ["worker_0"], [])
    assert trial.tensor("gradient/Net_conv1.weight").steps(modes.TRAIN) == [0, 2]
    assert trial.tensor("scalar/step").steps() == [0, 1, 2]


@pytest.mark.parametrize(
    ("script", "config"),
    [("import smdebug", {}), ("from tensortap.sdk import PyTorch", None)],
    ids=["script", "launcher"],
)
def test_a_real_smdebug_that_shadows_ours_is_pointed_out(fresh, tmp_path, script, config):
    (tmp_path / "other" / "smdebug").mkdir(parents=True)
    (tmp_path / "other" / "smdebug" / "__init__.py").touch()
    for path, count in ((str(tmp_path / "other"), 1), ("", 0)):
        run = fresh("-c", script, config=config, env={"PYTHONPATH": path})
        assert sum("shadows tensortap's" in line and "pip uninstall smdebug" in line for line in run.said) == count
