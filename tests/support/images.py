"""Images for the tests that are marked `docker`.

With TENSORTAP_TEST_WHEELS, a folder that holds a folder of wheels for each framework, they are built with no network.
BASE_IMAGE replaces the default base.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path

from filelock import FileLock

from tensortap.containers.engine import EngineError, connect
from tensortap.sdk.docker_run import LABEL
from tests.support import CACHE, missing
from tests.support.cli import tensortap


def build_options(framework: str) -> list[str]:
    try:
        with connect() as client:
            client.ping()
    except EngineError:
        missing("No Docker engine answers. Start one to run this test.")
    base, wheels = os.environ.get("BASE_IMAGE"), os.environ.get("TENSORTAP_TEST_WHEELS")
    return [*(["--base", base] if base else []), *(["--wheels", str(Path(wheels, framework))] if wheels else [])]


@functools.cache
def built_image(framework: str) -> str:
    """Built from the code under test. The lock lets a second test process use the first one's layers."""
    options = build_options(framework)
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "build.lock", timeout=1800):
        return tensortap("build", framework, *options, "--tag", f"tensortap-test:{framework}").stdout.strip()


def containers_of(job_name: str) -> list[object]:
    with connect() as client:
        return client.api.containers(all=True, filters={"label": f"{LABEL}={job_name}"})
