"""`tensortap run` from one environment, for a project in another that does not have tensortap."""

from __future__ import annotations

import json
import os
import subprocess
import sysconfig
import venv
from collections.abc import Collection
from pathlib import Path

import pytest

from tensortap.core.modes import ModeKeys
from tensortap.injector.startup import ADAPTERS
from tensortap.trials import create_trial
from tests.support.cli import TENSORTAP, tensortap, write_script
from tests.support.jobs import leftovers

pytestmark = pytest.mark.usefixtures("workspace")
OUR_PACKAGES = Path(sysconfig.get_path("purelib"))
SYSTEM_PATH = "/usr/bin:/bin"
#: tensortap, and what it needs outside the training process.
LAUNCHER = ("tensortap", "boto3", "botocore", "docker", "matplotlib", "pandas", "pathspec", "plotly", "rich", "typer")
TRAIN = """
    import json, sys, torch

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for step in range(3):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(torch.ones(4, 2)), torch.zeros(4, 1))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(json.dumps({"prefix": sys.prefix, "losses": losses}))
"""
WHERE = "import sys; print(sys.prefix, 'tensortap.injector.startup' in sys.modules, *sys.argv[1:])"


def environment(folder: Path, left_out: Collection[str], programs: dict[str, str]) -> Path:
    """A virtual environment with our packages, but for those whose names hold one of `left_out`."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for package in OUR_PACKAGES.iterdir():
        if not any(part in package.name for part in left_out):
            (packages / package.name).symlink_to(package)
    for name, module in programs.items():
        (folder / "bin" / name).write_text(f"#!{folder}/bin/python\nfrom {module} import main\nmain()\n")
        (folder / "bin" / name).chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def project(tmp_path_factory) -> Path:
    folder = environment(tmp_path_factory.mktemp("project"), LAUNCHER, {"torchrun": "torch.distributed.run"})
    check = f"import importlib.util as u; print([name for name in {(*LAUNCHER, 'smdebug')} if u.find_spec(name)])"
    assert subprocess.check_output([folder / "bin/python", "-c", check], text=True) == "[]\n"
    return folder


@pytest.fixture(scope="module")
def tool(tmp_path_factory) -> Path:
    """The command as `pipx install` leaves it: in an environment with no framework."""
    folder = environment(tmp_path_factory.mktemp("tool"), ADAPTERS, {"tensortap": "tensortap.sdk.cli"})
    return folder / "bin/tensortap"


def with_path(*folders: object, **variables: str) -> dict[str, str]:
    return {**os.environ, "PATH": os.pathsep.join(map(str, (*folders, SYSTEM_PATH))), **variables}


def test_the_activated_environments_torchrun_is_started_and_recorded(project, workspace) -> None:
    command = ["--", "torchrun", "--standalone", write_script("train.py", TRAIN)]
    report = json.loads(tensortap("run", "--out", "trial", *command, env=with_path(project / "bin")).stdout)
    assert report["prefix"] == str(project)
    _, losses = create_trial("trial").tensor("mse_loss_output_0").series("value", ModeKeys.TRAIN)
    assert losses.tolist() == report["losses"]
    assert leftovers(workspace) == []


def test_installed_as_a_tool_it_runs_a_module_with_the_python_on_path(tool, project) -> None:
    write_script("package/train.py", WHERE)
    arguments = ["-m", "package.train", "--out", "x", "-m"]
    result = tensortap("run", *arguments, program=tool, env=with_path(project / "bin"))
    assert result.stdout == f"{project} True --out x -m\n"
    assert f"Running package.train with {project}/bin/python\n" in result.stderr
    assert [folder.name[:14] for folder in Path("trials-out").iterdir()] == ["package-train-"]


@pytest.mark.parametrize("is_named_by_path", [True, False])
def test_a_script_runs_in_the_environment_that_the_user_chose(project, is_named_by_path) -> None:
    """Ours has a framework too. It is chosen by giving the command's path, and the other by activating it."""
    ours = Path(TENSORTAP).parent
    program = TENSORTAP if is_named_by_path else "tensortap"
    variables = with_path(project / "bin", *([] if is_named_by_path else [ours]))
    result = tensortap("run", write_script("train.py", WHERE), program=program, env=variables)
    assert result.stdout == f"{ours.parent if is_named_by_path else project} True\n"


def test_beside_any_framework_with_nothing_activated_a_script_runs_in_our_environment(tool) -> None:
    write_script("site/jax/__init__.py", "")
    variables = with_path(PYTHONPATH=os.path.abspath("site"))
    result = tensortap("run", write_script("train.py", WHERE), program=tool, env=variables)
    assert result.stdout == f"{tool.parents[1]} True\n"


def test_the_kit_adds_no_other_package_and_keeps_the_users_sitecustomize(tmp_path) -> None:
    """The two kits are those of a `tensortap run` inside another."""
    venv.create(tmp_path / "bare", symlinks=True)
    write_script("own/sitecustomize.py", "import sys; sys.customized = getattr(sys, 'customized', 0) + 1")
    check = "import sys, importlib.util as u; print(sys.customized, u.find_spec('numpy'), bool(u.find_spec('smdebug')))"
    inner = [TENSORTAP, "run", "--", tmp_path / "bare/bin/python", "-c", check]
    result = tensortap("run", "--", *inner, env=with_path(PYTHONPATH=os.path.abspath("own")))
    assert result.stdout == "1 None True\n"


def test_a_folder_that_cannot_be_written_names_the_option_for_another() -> None:
    Path("trials-out").touch()
    result = tensortap("run", write_script("train.py", "print('ran')"), code=2)
    assert ("--out" in result.stderr, result.stdout) == (True, "")
