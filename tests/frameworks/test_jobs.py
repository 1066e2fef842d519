"""The unedited examples, through an estimator to a trial on S3, and the versions that all of this follows."""

import re
from importlib import metadata

import numpy as np
import pytest
from packaging.requirements import Requirement
from sklearn.datasets import load_digits

from smdebug import modes
from tensortap.core.errors import ConfigError
from tensortap.core.stores import open_store
from tensortap.sdk import CollectionConfig, DebuggerHookConfig, MXNet, TensorFlow
from tensortap.trials import create_trial
from tests.frameworks.running import ONE_THREAD, run
from tests.support import REPOSITORY
from tests.support.images import BUILD_SECONDS, built_image
from tests.support.jobs import archive


@pytest.mark.docker
@pytest.mark.timeout(BUILD_SECONDS + 300)
@pytest.mark.parametrize(
    ("framework", "estimator", "example", "weight", "rate", "model"),
    [
        ("tensorflow", TensorFlow, "keras_digits", "Sequential_fc1.kernel", 0.5, "model.keras"),
        ("mxnet", MXNet, "mxnet_digits", "Net_fc1.weight", 0.5 / 50, "model.params"),
    ],
    ids=["tensorflow", "mxnet"],
)
def test_an_example_runs_in_its_image(workspace, s3_bucket, framework, estimator, example, weight, rate, model):
    digits = load_digits()
    np.savez("digits.npz", data=digits.data, target=digits.target)
    open_store(s3_bucket).put_file("data/digits.npz", "digits.npz")
    collections = [CollectionConfig(name) for name in ("weights", "gradients", "losses")]
    job = estimator(
        REPOSITORY / "examples" / example / "train.py",
        image_uri=built_image(framework),
        instance_type="local",
        hyperparameters={"epochs": 2},
        environment=ONE_THREAD,
        output_path=f"{s3_bucket}/models",
        debugger_hook_config=DebuggerHookConfig(f"{s3_bucket}/runs", None, {"save_interval": 1}, collections),
    )
    job.fit({"train": f"{s3_bucket}/data"})

    trial = create_trial(job.latest_job_debugger_artifacts_path())
    assert trial.path.startswith(f"{s3_bucket}/runs/")
    assert (trial.status, trial.step_count(modes.TRAIN)) == ("completed", 60)
    assert model in archive(job.model_data)
    losses = trial.tensor("loss_output_0").series("value", modes.TRAIN)[1]
    assert losses[-5:].mean() < losses[0] / 2
    before, after = (trial.tensor(weight).value(step, modes.TRAIN) for step in (40, 41))
    gradient = trial.tensor(f"gradient/{weight}").value(40, modes.TRAIN)
    assert np.abs(rate * gradient).max() > 1e-3
    np.testing.assert_allclose(before - rate * gradient, after, atol=1e-6)


@pytest.mark.parametrize(("estimator", "version"), [(TensorFlow, "2.21"), (MXNet, "1.9")])
def test_an_estimator_names_the_version_that_has_an_image(estimator, version):
    script = REPOSITORY / "examples" / "keras_digits" / "train.py"
    assert estimator(script, framework_version=version, instance_type="local").framework_version == version
    with pytest.raises(ConfigError, match=f"such as '{version}"):
        estimator(script, framework_version="1.6", instance_type="local")


def test_the_docs_have_the_pinned_versions():
    pins = {}
    for requirement in map(Requirement, metadata.requires("tensortap")):
        if extra := re.search(r'extra == "(.+?)"', str(requirement.marker)):
            pins.setdefault(extra[1], set()).add(Requirement(str(requirement).partition(";")[0]))
    rows = re.findall(r"^\| `([\w-]+)` \| (`.+?`) \|", (REPOSITORY / "docs" / "images.md").read_text(), re.MULTILINE)
    documented = {extra: set(map(Requirement, re.findall("`(.+?)`", cell))) for extra, cell in rows if extra in pins}
    assert documented == pins


def test_a_version_that_cannot_be_patched_trains_with_one_warning(tmp_path):
    """Stands in for a future MXNet in which a patch point is gone."""
    (tmp_path / "config.json").write_text('{"LocalPath": "trial"}')
    script = """if True:
        import os
        from tensortap.injector import startup
        import mxnet as mx
        mx.__version__ = "9.0"
        del mx.gluon.Trainer.update
        os.environ["TENSORTAP_CONFIG"] = "config.json"
        startup.start()
        model = mx.gluon.nn.Dense(1)
        model.initialize()
        trainer = mx.gluon.Trainer(model.collect_params(), "sgd")
        with mx.autograd.record():
            loss = model(mx.nd.ones((2, 3)))
        loss.backward()
        trainer.step(2)
        print(model.bias.data().asscalar())
    """
    result = run("mxnet", "-c", script, cwd=tmp_path)
    assert float(result.stdout) == pytest.approx(-0.01)
    assert result.stderr.count("tensortap: mxnet 9.0 is not recorded") == 1
    assert "Models of mxnet" in [gap.what for gap in create_trial(tmp_path / "trial").gaps]
