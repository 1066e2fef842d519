"""A stand-in for SageMaker. moto keeps the API's records, and a job's request is played on the Docker engine."""

from __future__ import annotations

import http.client
import io
import json
import os
import re
import socket
import subprocess
import sys
import tarfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import boto3
from docker.errors import APIError

from tensortap.containers.images.engine import connect
from tensortap.containers.relay import relaying
from tests.support import wait_for
from tests.support.s3 import DUMMY_AWS, free_ports, is_open

ACCOUNT = "123456789012"
ROLE = f"arn:aws:iam::{ACCOUNT}:role/Training"
REGISTRY = f"{ACCOUNT}.dkr.ecr.us-east-1.amazonaws.com"
LOG_GROUP = "/aws/sagemaker/TrainingJobs"
#: So small that every log is read in pages.
_PAGE_SIZES = {"DescribeLogStreams": 1, "GetLogEvents": 50}


@contextmanager
def moto_server(folder: Path) -> Iterator[int]:
    (port,) = free_ports(1)
    with (folder / "moto.log").open("wb") as log:
        command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        wait_for(lambda: is_open(port), "moto's server")
        yield port
    finally:
        server.kill()
        server.wait(30)


@dataclass
class Job:
    """`state` replaces members of what moto says of the job, for which every job is Completed at once."""

    request: dict
    state: dict = field(default_factory=lambda: {"TrainingJobStatus": "InProgress", "SecondaryStatus": "Training"})
    stopping: threading.Event = field(default_factory=threading.Event)

    def end(self, status: str, **state: str) -> None:
        self.state = {"TrainingJobStatus": status, "SecondaryStatus": status, **state}


class Platform(ThreadingHTTPServer):
    """The endpoint of every service but S3.

    Attributes:
        image: The local image that requests are played in. With none, a job runs until the test ends it.
        plain_train: Whether the image is started with just `train`, whatever entry point the request names.
        restarts_spot_jobs: Whether a spot job's request is played twice, each time on a new instance.
        caller: The ARN that STS gives as the caller's identity, if not that of moto's user.
        faults: For an operation, the error codes of its next calls. "Lost" loses the answer of a call that worked.
        changes: For an operation, what to do to moto's answer.
    """

    def __init__(self, moto_port: int, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.moto_port, self.folder, self.url = moto_port, folder, f"http://127.0.0.1:{self.server_port}"
        self.image, self.plain_train = None, False
        self.jobs, self.calls, self.faults, self.changes = {}, Counter(), {}, {}
        self.restarts_spot_jobs = False
        self.caller = None
        self._players = []
        self.logs = self.client("logs")
        with suppress(self.logs.exceptions.ResourceAlreadyExistsException):
            self.logs.create_log_group(logGroupName=LOG_GROUP)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def client(self, service: str):
        """Straight to moto."""
        return boto3.session.Session().client(service, endpoint_url=f"http://127.0.0.1:{self.moto_port}")

    @property
    def request(self) -> dict:
        return list(self.jobs.values())[-1].request

    def log(self, stream: str, lines: list[str]) -> None:
        with suppress(self.logs.exceptions.ResourceAlreadyExistsException):
            self.logs.create_log_stream(logGroupName=LOG_GROUP, logStreamName=stream)
        events = [{"timestamp": int(time.time() * 1000), "message": line[-1000:]} for line in lines if line]
        for start in range(0, len(events), 5000):
            self.logs.put_log_events(logGroupName=LOG_GROUP, logStreamName=stream, logEvents=events[start:][:5000])

    def logged(self, job_name: str) -> list[str]:
        found = self.logs.describe_log_streams(logGroupName=LOG_GROUP, logStreamNamePrefix=f"{job_name}/")["logStreams"]
        pages = [self.logs.get_log_events(logGroupName=LOG_GROUP, logStreamName=one["logStreamName"]) for one in found]
        return [event["message"] for page in pages for event in page["events"]]

    def start(self, request: dict) -> None:
        job = self.jobs[request["TrainingJobName"]] = Job(request)
        if self.image:
            self._players.append(threading.Thread(target=self._play, args=(job,)))
            self._players[-1].start()

    def close(self) -> None:
        for job in self.jobs.values():
            job.stopping.set()
        for player in self._players:
            player.join(150)
        self.shutdown()
        self.server_close()

    def _play(self, job: Job) -> None:
        try:
            if job.request.get("EnableManagedSpotTraining") and self.restarts_spot_jobs:
                _Play(self, job).run()
                (self.folder / job.request["TrainingJobName"]).rename(self.folder / f"lost-{os.urandom(4).hex()}")
            status, state = _Play(self, job).run()
        except Exception:
            status, state = "Failed", {"FailureReason": f"The stand-in failed: {traceback.format_exc()}"}
        job.end(status, **state)


class _Handler(BaseHTTPRequestHandler):
    server: Platform

    def do_POST(self) -> None:
        platform, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        operation = self.headers.get("X-Amz-Target", "").rpartition(".")[2]
        request = json.loads(body) if operation else {}
        platform.calls[operation] += 1
        fault = platform.faults[operation].pop(0) if platform.faults.get(operation) else None
        job = platform.jobs.get(request.get("TrainingJobName"))
        if operation == "CreateTrainingJob" and job:
            fault = "ResourceInUse"
        if operation == "StopTrainingJob" and job.state["TrainingJobStatus"] != "InProgress":
            fault = "ValidationException"
        if fault and fault != "Lost":
            return self._answer(400, {"__type": fault, "message": "As the test has asked."})
        if operation == "StopTrainingJob":  # moto lacks it
            job.end("Stopping")
            job.stopping.set()
            return self._answer(200, {})
        if operation in _PAGE_SIZES:
            body = json.dumps({**request, "limit": _PAGE_SIZES[operation]}).encode()
        status, answer = self._ask_moto(body)
        if status == 200 and operation == "CreateTrainingJob":
            platform.start(request)
        if status == 200 and operation == "DescribeTrainingJob" and job:
            # moto forgets some of the request, and makes up some of the rest.
            members = {**json.loads(answer), **job.request, **job.state}
            answer = {name: value for name, value in members.items() if value is not None}
        if platform.caller and b"Action=GetCallerIdentity" in body:
            answer = re.sub(rb"<Arn>.*</Arn>", f"<Arn>{platform.caller}</Arn>".encode(), answer)
        if operation in platform.changes:
            answer = platform.changes[operation](json.loads(answer))
        return self._answer(503, {}) if fault else self._answer(status, answer)

    def _ask_moto(self, body: bytes) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self.server.moto_port, timeout=60)
        try:
            connection.request("POST", self.path, body, {**self.headers, "Content-Length": str(len(body))})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def _answer(self, status: int, answer: bytes | dict) -> None:
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args: object) -> None:
        pass


class _Play:
    """Knows only the request and S3, and follows SageMaker's documented contract."""

    def __init__(self, platform: Platform, job: Job) -> None:
        self._platform, self._job, self._request = platform, job, job.request
        self._name, self._s3 = job.request["TrainingJobName"], boto3.session.Session().client("s3")
        hosts = [f"algo-{n + 1}" for n in range(job.request["ResourceConfig"]["InstanceCount"])]
        self._roots = {host: platform.folder / self._name / host for host in hosts}
        self._checkpoints = job.request.get("CheckpointConfig", {})

    def run(self) -> tuple[str, dict]:
        with connect() as client, ExitStack() as stack:
            network = client.networks.create(f"platform-{os.urandom(4).hex()}")
            stack.callback(network.remove)
            gateway = network.attrs["IPAM"]["Config"][0]["Gateway"]
            endpoints = {}
            for name, url in (("_S3", self._s3.meta.endpoint_url), ("", self._platform.url)):
                listener = stack.enter_context(socket.create_server((gateway, 0)))
                outside = partial(socket.create_connection, ("127.0.0.1", urlsplit(url).port))
                stack.enter_context(relaying(listener, outside))
                endpoints[f"AWS_ENDPOINT_URL{name}"] = f"http://{gateway}:{listener.getsockname()[1]}"
            containers = {}
            for host in self._roots:
                self._lay_out(host)
                container = containers[host] = self._create(client, host, network.name, endpoints)
                stack.callback(container.remove, force=True)
                network.disconnect(container)
                network.connect(container, aliases=[host])
                container.start()
            failure = self._attend(containers)
        self._upload()
        if failure:
            return "Failed", {"FailureReason": failure}
        return "Stopped" if self._job.stopping.is_set() else "Completed", {}

    def _lay_out(self, host: str) -> None:
        root, channels = self._roots[host], self._request.get("InputDataConfig", [])
        for folder in ("input/config", "model", "output/data", "checkpoints"):
            (root / folder).mkdir(parents=True)
        configs = {
            "hyperparameters": self._request["HyperParameters"],
            "inputdataconfig": {channel["ChannelName"]: {"TrainingInputMode": "File"} for channel in channels},
            "resourceconfig": {"current_host": host, "hosts": list(self._roots), "network_interface_name": "eth0"},
        }
        configs["resourceconfig"]["current_instance_type"] = self._request["ResourceConfig"]["InstanceType"]
        for name, config in configs.items():
            (root / f"input/config/{name}.json").write_text(json.dumps(config))
        for channel in channels:
            self._download(channel["DataSource"]["S3DataSource"]["S3Uri"], root / "input/data" / channel["ChannelName"])
        if self._checkpoints:
            self._download(self._checkpoints["S3Uri"], root / "checkpoints")

    def _download(self, uri: str, folder: Path) -> None:
        bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        for item in self._s3.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", ()):
            path = folder / (item["Key"].removeprefix(prefix).lstrip("/") or os.path.basename(prefix))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._s3.get_object(Bucket=bucket, Key=item["Key"])["Body"].read())

    def _create(self, client, host: str, network: str, endpoints: dict):
        algorithm = {} if self._platform.plain_train else self._request["AlgorithmSpecification"]
        arn = f"arn:aws:sagemaker:us-east-1:{ACCOUNT}:training-job/{self._name}"
        own = {"TRAINING_JOB_NAME": self._name, "TRAINING_JOB_ARN": arn, "USER": "someone"}
        root, checkpoints = self._roots[host], self._checkpoints.get("LocalPath", "/opt/ml/checkpoints")
        return client.containers.create(
            self._platform.image,
            algorithm.get("ContainerArguments", ["train"]),
            entrypoint=algorithm.get("ContainerEntrypoint"),
            environment={**DUMMY_AWS, **endpoints, **own, **self._request.get("Environment", {})},
            volumes=[f"{root}:/opt/ml", f"{root}/checkpoints:{checkpoints}"],
            hostname=host,
            network=network,
            user=os.getuid(),
        )

    def _attend(self, containers: dict) -> str:
        """The first host to fail decides, and the others are stopped. Returns the FailureReason."""
        failure, told, shown = "", False, dict.fromkeys(containers, 0)
        while containers:
            time.sleep(0.2)
            if not told and (told := bool(failure) or self._job.stopping.is_set()):
                for container in containers.values():
                    with suppress(APIError):
                        container.kill("SIGTERM")
            for host, container in list(containers.items()):
                container.reload()
                lines = container.logs().decode(errors="replace").split("\n")[:-1]
                self._platform.log(f"{self._name}/{host}-1700000000", lines[shown[host] :])
                shown[host] = len(lines)
                if container.status == "exited":
                    del containers[host]
                    if (code := container.attrs["State"]["ExitCode"]) and not told and not failure:
                        path = self._roots[host] / "output/failure"
                        said = path.read_text()[:1024] if path.exists() else ""
                        failure = f"AlgorithmError: {said}, exit code: {code}"
        return failure

    def _upload(self) -> None:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as tar:
            for path in (path for root in self._roots.values() for path in (root / "model").iterdir()):
                tar.add(path, path.name)
        output = self._request["OutputDataConfig"]["S3OutputPath"]
        files = {f"{output}/{self._name}/output/model.tar.gz": packed.getvalue()}
        for path in (self._roots["algo-1"] / "checkpoints").iterdir():
            files[f"{self._checkpoints['S3Uri']}/{path.name}"] = path.read_bytes()
        for uri, data in files.items():
            bucket, _, key = uri.removeprefix("s3://").partition("/")
            self._s3.put_object(Bucket=bucket, Key=key, Body=data)


def _main(*command: str) -> int:
    """Runs a command beside a platform on which no job ever ends, and leaves the requests in requests.json."""
    with moto_server(Path.cwd()) as port:
        os.environ["AWS_ENDPOINT_URL_S3"] = os.environ["AWS_ENDPOINT_URL"]
        platform = Platform(port, Path("platform"))
        code = subprocess.call(command, env={**os.environ, "AWS_ENDPOINT_URL": platform.url})
        Path("requests.json").write_text(json.dumps({name: job.request for name, job in platform.jobs.items()}))
    return code


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
