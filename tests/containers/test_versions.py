"""The extras' ranges, the table of pins, and the page that shows both."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hatchling.metadata.core import ProjectMetadata
from packaging.requirements import Requirement

from tensortap.containers.images.build import _pins_in_wheels
from tensortap.containers.images.frameworks import find_framework, pin_table
from tests.support import REPOSITORY

PIP = (sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--no-index", "--no-build-isolation")


@pytest.fixture(scope="module")
def extras() -> dict[str, list[Requirement]]:
    """From the checkout, since the environment may have been made before pyproject.toml changed."""
    declared = ProjectMetadata(str(REPOSITORY), None).core.optional_dependencies
    return {name: [Requirement(text) for text in texts] for name, texts in declared.items()}


def test_the_extra_leaves_the_installed_pytorch_and_numpy_alone() -> None:
    result = subprocess.run([*PIP, "--report", "-", f"{REPOSITORY}[pytorch]"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [package["metadata"]["name"] for package in json.loads(result.stdout)["install"]] == ["tensortap"]


@pytest.mark.parametrize(
    ("extra", "installed"),
    [
        ("pytorch", {"torch": "2.3.0+cu121"}),
        ("pytorch", {"torch": "2.14.1"}),
        ("tensorflow", {"tensorflow": "2.15.0"}),
        ("tensorflow", {"tensorflow": "2.21.0"}),
        ("tensorflow-cpu", {"tensorflow-cpu": "2.16.2"}),
    ],
)
def test_an_extra_asks_for_nothing_but_the_framework_that_the_user_has(extras, extra, installed) -> None:
    assert {needed.name for needed in extras[extra]} == set(installed)
    assert all(installed[needed.name] in needed.specifier for needed in extras[extra])


def test_every_pin_is_in_the_range_of_its_extra(extras) -> None:
    table = pin_table()
    assert set(extras) - set(table) == {"lightgbm", "parquet", "tensorflow-cpu"}
    for name in set(extras) & set(table):
        package, version = table[name][0].split("==")
        (needed,) = (needed for needed in extras[name] if needed.name == package)
        assert version in needed.specifier, name


def test_a_build_from_wheels_takes_the_pin_or_else_what_the_folder_has(capfd) -> None:
    framework = find_framework("tensorflow")
    keras = framework.pins()["keras"]
    names = [f"keras-{keras}", "keras-99.0", "tensorflow-2.9.0", "tensorflow-2.19.1+cpu"]
    wheels = [Path(f"{name}-py3-none-any.whl") for name in names]
    assert _pins_in_wheels(framework, wheels) == {"tensorflow": "2.19.1", "keras": keras}
    said = capfd.readouterr().err
    assert "the image gets tensorflow 2.19.1" in said
    assert "no wheel of tf-keras" in said


def test_the_page_on_images_shows_the_ranges_and_the_pins(extras) -> None:
    page = (REPOSITORY / "docs/images.md").read_text()
    rows = re.findall(r"^\| `([a-z][\w-]*)` \|(.*?)\|(.*?)\|.*\|$", page, re.MULTILINE)
    ranges = {name: {Requirement(text) for text in re.findall("`(.*?)`", cell)} for name, cell, _ in rows}
    assert ranges == {name: set(needed) for name, needed in extras.items()}
    table = pin_table()
    for name, _, cell in rows:
        assert re.findall("`(.*?)`", cell) == table.get(name, []), name
    ends = [re.search(r"pytorch=([\d.]+)", " ".join(table[f"pytorch-{end}"]))[1] for end in ("oldest", "newest")]
    assert "PyTorch {} and {}".format(*ends) in page
