"""`tensortap build --push`, to a real registry that asks for ECR's kind of password."""

from __future__ import annotations

import io
import json
import shutil
import subprocess
import tarfile

import pytest
from typer.testing import CliRunner

from tensortap.containers.images.engine import EngineError, connect
from tensortap.sdk.cli import _app
from tests.support import CACHE, missing, wait_for
from tests.support.cli import tensortap
from tests.support.images import build_options
from tests.support.s3 import free_ports, is_open

#: The bcrypt hash of the password that moto's ECR hands out.
PASSWORDS = "AWS:$2b$04$jMT61sOcy3aVZwX7ZgeIjenU4FBFwC8Ns9P3SxWAajHuAyjV7EBzW"


@pytest.fixture
def registry(tmp_path):
    if not (program := shutil.which("docker-registry") or shutil.which(CACHE / "registry/usr/bin/docker-registry")):
        missing("There is no docker-registry on PATH. Install Debian's package of that name.")
    (port,) = free_ports(1)
    (tmp_path / "passwords").write_text(PASSWORDS)
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}},
        "http": {"addr": f"127.0.0.1:{port}"},
        "auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "passwords")}},
    }
    (tmp_path / "registry.yml").write_text(json.dumps(config))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, "serve", tmp_path / "registry.yml"], **quiet) as server:
        try:
            wait_for(lambda: is_open(port), "the registry")
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def build(monkeypatch):
    """The command, with an image of one file in the place of a framework's, which would take minutes to compress."""
    build_options("pytorch")
    built = set()

    def build_image(framework, show, tag, **options):
        assert options["platform"] == "linux/amd64"  # whatever this engine is for
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as tar:
            tar.addfile(tarfile.TarInfo("file"))
        with connect() as client:
            client.api.import_image_from_data(packed.getvalue(), *tag.rsplit(":", 1))
            built.add(image := client.images.get(tag).id)
        return image

    monkeypatch.setattr("tensortap.containers.images.build.build_image", build_image)
    yield lambda *options: CliRunner().invoke(_app, ["build", "pytorch", "--push", *options], catch_exceptions=False)
    with connect() as client:
        for image in built:
            client.images.remove(image, force=True)


@pytest.mark.docker
def test_an_image_goes_to_ecr_unless_its_tag_names_a_registry(build, registry, platform, tmp_path) -> None:
    def at_our_registry(answer: dict) -> dict:
        return {"authorizationData": [{**answer["authorizationData"][0], "proxyEndpoint": f"https://{registry}"}]}

    platform.changes["GetAuthorizationToken"] = at_our_registry
    assert build("--tag", "tensortap-pushed:7").stdout == f"{registry}/tensortap-pushed:7\n"
    assert platform.client("ecr").describe_repositories(repositoryNames=["tensortap-pushed"])["repositories"]
    assert list(tmp_path.glob("registry/**/repositories/tensortap-pushed/_manifests/tags/7"))

    platform.calls.clear()
    with pytest.raises(EngineError, match=r"Cannot push .*team/mine:1.*docker login"):
        build("--tag", f"{registry}/team/mine:1")
    assert not platform.calls


def test_nothing_is_built_that_cannot_be_pushed(monkeypatch) -> None:
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "Cannot push tensortap-pytorch:0.1.0 to ECR" in tensortap("build", "pytorch", "--push", code=2).stderr
