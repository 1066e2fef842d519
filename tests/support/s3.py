"""An S3 server on the loopback: SeaweedFS where it is installed, and moto's otherwise."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support import CACHE, IN_CI, missing, wait_for

DUMMY_AWS = {
    "AWS_ACCESS_KEY_ID": "test-key-id",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for listener in sockets:
            listener.bind(("127.0.0.1", 0))
        return [listener.getsockname()[1] for listener in sockets]


def is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def s3_server(folder: Path) -> Iterator[str]:
    """Gives the server's URL. In its first 20 seconds, SeaweedFS makes writes to a second bucket wait."""
    os.environ.update(DUMMY_AWS)  # without keys, boto3 would go looking for some
    port, *others = free_ports(8)
    log = folder / "server.log"
    with log.open("wb") as output:
        server = subprocess.Popen(_command(folder, port, others), stdout=output, stderr=output, cwd=folder)
    try:
        url = f"http://127.0.0.1:{port}"
        client = boto3.client("s3", endpoint_url=url, config=Config(retries={"total_max_attempts": 1}))

        def answers() -> bool:
            assert server.poll() is None, f"The S3 server exited:\n{log.read_text()[-3000:]}"
            try:
                client.list_buckets()
            except (BotoCoreError, ClientError):
                return False
            return True

        wait_for(answers, "the S3 server")
        yield url
    finally:
        server.kill()
        server.wait(30)
        for number in others:  # SeaweedFS has no option that moves these
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{number}.sock"):
                leftover.unlink(missing_ok=True)


def _command(folder: Path, port: int, others: list[int]) -> list[str]:
    search = os.pathsep.join([os.environ.get("PATH", ""), str(CACHE / "seaweedfs" / "bin")])
    weed = os.environ.get("TENSORTAP_TEST_WEED") or shutil.which("weed", path=search)
    if not weed:
        if IN_CI:
            missing("SeaweedFS is not installed. Put `weed` on PATH, or name it in TENSORTAP_TEST_WEED.")
        return [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    return [
        *(weed, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        # Each bucket takes volumes of its own, and each test takes a bucket.
        *("-volume.max=4000", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=0"),
        *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("s3", "filer")),
        *(f"-{name}={number}" for name, number in zip(names, [port, *others], strict=True)),
    ]
