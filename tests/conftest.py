from __future__ import annotations

import os
import uuid
from collections.abc import Iterator

import boto3
import pytest

from tests.support.s3 import DUMMY_AWS, free_ports, s3_server


def pytest_configure() -> None:
    """No test, and no process that one starts, may reach AWS or use the developer's own settings."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "SMDEBUG_", "TENSORTAP_")) and not name.startswith("TENSORTAP_TEST_"):
            del os.environ[name]
    os.environ.update(DUMMY_AWS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_ports(1)[0]}")


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture
def s3_bucket(s3_endpoint: str, monkeypatch: pytest.MonkeyPatch) -> str:
    """The s3:// path of a new bucket, on a server that this process and its children now use."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    name = f"test-{uuid.uuid4().hex[:12]}"
    boto3.client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"
