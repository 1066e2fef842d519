"""Our images for other versions, for GPUs and for SageMaker's processors."""

from __future__ import annotations

import io
import os
import re
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest

from tensortap.containers.images.build import _context_texts, build_image
from tensortap.containers.images.engine import EngineError, connect
from tensortap.containers.images.frameworks import find_framework
from tensortap.core.errors import ConfigError
from tensortap.sdk import MXNet, PyTorch, TensorFlow
from tests.support.cli import tensortap, tensortap_json
from tests.support.images import build_options


@pytest.mark.parametrize(
    ("kind", "options", "tag"),
    [
        (PyTorch, {"framework_version": "2.13", "py_version": "py3"}, "pytorch:0.1.0"),
        (PyTorch, {"framework_version": "2.6", "py_version": "py312"}, "pytorch:0.1.0-2.6-py312"),
        (PyTorch, {"gpus": 1}, "pytorch:0.1.0-cuda"),
        (TensorFlow, {"instance_type": "local_gpu", "framework_version": "2.18.1"}, "tensorflow:0.1.0-2.18.1-cuda"),
    ],
)
def test_an_estimator_picks_the_variant_for_its_version_and_processor(kind, options, tag) -> None:
    assert kind("train.py", **{"instance_type": "local", **options}).training_image_uri() == f"tensortap-{tag}"


def test_mxnet_has_fewer_variants() -> None:
    with pytest.raises(ConfigError, match="no CUDA image for mxnet"):
        MXNet("train.py", instance_type="local_gpu")
    with pytest.raises(ConfigError, match=re.escape("needs Python 3.10 to 3.11")):
        MXNet("train.py", "1.9", "py312", instance_type="local")


def test_another_tensorflow_brings_its_own_keras_and_cuda() -> None:
    variant = find_framework("tensorflow").variant("2.18", cuda=True)
    lines = _context_texts(variant, variant.pins(), names_index=False)["wheels/requirements.txt"].splitlines()
    assert [line for line in lines if "==" in line] == ["tensorflow[and-cuda]==2.18.*", "tf-keras==2.18.*"]


def empty_wheel(name, version, requires=""):
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(f"wheels/{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"
        )
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.fixture
def wheels(workspace):
    """Empty wheels, since PyTorch with CUDA is several GB."""
    Path("wheels").mkdir()
    for requirement in find_framework("pytorch").requirements():
        empty_wheel(requirement.name, "999")
    for version in ("2.5.1", "2.6.0", "2.6.1"):
        empty_wheel("torch", version, "Requires-Dist: nvidia-cublas\n")
    return ["--wheels", "wheels"]


@pytest.mark.docker
def test_a_build_takes_another_version_with_cuda(wheels) -> None:
    options = ["pytorch", *build_options("pytorch"), *wheels, "--tag", "tensortap-test:variant"]
    assert "no wheels of NVIDIA's" in tensortap("build", *options, "--cuda", code=2).stderr
    assert "no wheel of torch 2.7" in tensortap("build", *options, "--framework-version", "2.7", code=2).stderr
    empty_wheel("nvidia-cublas", "12")
    built = tensortap_json("build", *options, "--framework-version", "2.6", "--cuda")
    with connect() as client:
        try:
            command = ["sh", "-c", "pip freeze; env"]
            said = client.containers.run(built["tag"], command, remove=True, network_mode="none").decode().split()
        finally:
            client.images.remove(built["tag"])
    assert built["framework_version"] == "2.6.1"
    assert {"torch==2.6.1", "nvidia-cublas==12", "NVIDIA_VISIBLE_DEVICES=all"} <= set(said)


@pytest.mark.docker
def test_a_base_for_another_processor_gives_no_image_for_sagemaker(wheels) -> None:
    """As on Apple Silicon. The base's registry is a closed port, so the engine cannot pull the right one."""
    build_options("pytorch")
    empty_wheel("nvidia-cublas", "12")
    base = f"{os.environ['AWS_ENDPOINT_URL'].removeprefix('http://')}/python:arm"
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("file"))
    subprocess.run(["docker", "import", "--platform", "linux/arm64", "-", base], input=packed.getvalue(), check=True)
    try:
        with pytest.raises(EngineError, match="linux/amd64"):
            build_image(find_framework("pytorch"), print, base=base, wheels=Path("wheels"), platform="linux/amd64")
    finally:
        with connect() as client:
            client.images.remove(base)
