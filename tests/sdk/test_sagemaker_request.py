"""What is sent to SageMaker, and what is made of its answers. No job is run here."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import threading

import boto3
import pytest

from tensortap.containers.contract.sagemaker import stop_this_job
from tensortap.containers.supervisor.rules.webhook_variables import with_webhooks
from tensortap.core.config.rules import rules_of
from tensortap.core.errors import ConfigError, TensortapError, TrialNotFound
from tensortap.core.stores import open_store
from tensortap.sdk import (
    CollectionConfig,
    DebuggerHookConfig,
    Estimator,
    JobFailed,
    PyTorch,
    Rule,
    TensorBoardOutputConfig,
    TrainingInput,
    get_execution_role,
    rule_configs,
)
from tensortap.trials import create_trial
from tests.support.cli import write_script
from tests.support.jobs import TORCHRUN, archive, leftovers
from tests.support.platform import ACCOUNT, REGISTRY, ROLE
from tests.support.recording import record_sample

IMAGE = f"{REGISTRY}/mine:1"


@pytest.fixture
def make(workspace, platform, s3_bucket):
    write_script("train.py", "print('trained')")
    usual = {"entry_point": "train.py", "image_uri": IMAGE, "role": ROLE, "instance_type": "ml.g5.xlarge"}
    return lambda **options: PyTorch(**{**usual, "output_path": f"{s3_bucket}/out", **options})


def started(estimator, platform, inputs=None):
    estimator.fit(inputs, wait=False)
    return estimator.latest_training_job, platform.jobs[estimator.latest_training_job.name]


def test_the_request_carries_every_setting(make, platform, s3_bucket, workspace) -> None:
    for path in ("src/main.py", "src/.git/HEAD", "lib/helper.py", "data/deep/a.txt"):
        write_script(path, path)
    collections = [CollectionConfig(f"mine{n}", {"include_regex": "x" * 300}) for n in range(25)]
    estimator = make(
        entry_point="main.py",
        source_dir="src",
        dependencies=["lib"],
        hyperparameters={"lr": 0.1, "id": "007"},
        environment={"A": "b c"},
        instance_count=2,
        distribution=TORCHRUN,
        tags={"équipe": "vision 2"},
        subnets=["subnet-1"],
        security_group_ids=["sg-1"],
        encrypt_inter_container_traffic=True,
        volume_size=100,
        volume_kms_key="alias/volume",
        use_spot_instances=True,
        max_run=3600,
        max_wait=7200,
        checkpoint_s3_uri=f"{s3_bucket}/checkpoints",
        checkpoint_local_path="/ckpt",
        debugger_hook_config=DebuggerHookConfig(f"{s3_bucket}/runs", None, {"save_interval": 5}, collections),
        rules=[Rule.custom("mine", source=write_script("checks.py", "def mine(trial): pass"))],
    )
    estimator.fit({"train": f"{s3_bucket}/data", "test": "data"}, wait=False, job_name="every-setting")

    request, top = dict(platform.request), f"{s3_bucket}/out/every-setting"
    channels = {
        one["ChannelName"]: one["DataSource"]["S3DataSource"]["S3Uri"] for one in request.pop("InputDataConfig")
    }
    carried = channels.pop("tensortap_files")
    assert channels == {"train": f"{s3_bucket}/data", "test": f"{top}/input/test/"}
    given = {name: json.loads(text) for name, text in request.pop("HyperParameters").items()}
    assert given.items() >= {"lr": 0.1, "id": "007", "sagemaker_program": "main.py"}.items()
    assert given["sagemaker_torch_distributed_enabled"] is True
    assert request.pop("AlgorithmSpecification")["TrainingImage"] == IMAGE
    assert request == {
        "TrainingJobName": "every-setting",
        "RoleArn": ROLE,
        "Environment": {"A": "b c"},
        "OutputDataConfig": {"S3OutputPath": f"{s3_bucket}/out"},
        "ResourceConfig": {
            "InstanceType": "ml.g5.xlarge",
            "InstanceCount": 2,
            "VolumeSizeInGB": 100,
            "VolumeKmsKeyId": "alias/volume",
        },
        "StoppingCondition": {"MaxRuntimeInSeconds": 3600, "MaxWaitTimeInSeconds": 7200},
        "Tags": [{"Key": "équipe", "Value": "vision 2"}],
        "VpcConfig": {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]},
        "EnableInterContainerTrafficEncryption": True,
        "EnableManagedSpotTraining": True,
        "CheckpointConfig": {"S3Uri": f"{s3_bucket}/checkpoints", "LocalPath": "/ckpt"},
    }

    code = archive(given["sagemaker_submit_directory"], "sourcedir.tar.gz")
    assert code == {"main.py": b"src/main.py", "lib/helper.py": b"lib/helper.py"}
    assert open_store(top).read("input/test/deep/a.txt") == b"data/deep/a.txt"
    config = json.loads(open_store(carried).read("debughookconfig.json"))
    assert config["S3OutputPath"] == f"{s3_bucket}/runs/every-setting/debug-output"
    assert len(config["CollectionConfigurations"]) == 25
    assert open_store(carried).read(config["Rules"][0]["Source"]) == b"def mine(trial): pass"
    described = estimator.latest_training_job.describe()
    assert estimator.model_data == described["ModelArtifacts"]["S3ModelArtifacts"]
    assert leftovers(workspace) == []


def test_a_kms_key_covers_what_we_upload_too(make, platform, monkeypatch) -> None:
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{platform.moto_port}")
    s3 = platform.client("s3")
    s3.create_bucket(Bucket="encrypted")
    make(output_path="s3://encrypted", output_kms_key="alias/output").fit(wait=False)
    assert platform.request["OutputDataConfig"]["KmsKeyId"] == "alias/output"
    for name, value in platform.request["Environment"].items():  # as the job's own uploads are made
        monkeypatch.setenv(name, value)
    open_store("s3://encrypted").put("marker", b"")
    open_store("s3://encrypted").put_file("tensors", "train.py")
    keys = [item["Key"] for item in s3.list_objects_v2(Bucket="encrypted")["Contents"]]
    assert [s3.head_object(Bucket="encrypted", Key=key).get("SSEKMSKeyId") for key in keys] == ["alias/output"] * 5


def test_the_role_the_image_and_the_bucket_have_defaults(make, platform, monkeypatch) -> None:
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{platform.moto_port}")
    session = boto3.Session(region_name="eu-west-1")
    arn = platform.client("iam").create_role(RoleName="Mine", Path="/a/", AssumeRolePolicyDocument="{}")["Role"]["Arn"]
    estimator = make(image_uri=None, output_path=None, role="Mine", sagemaker_session=session)
    with pytest.raises(ConfigError, match=r"tensortap build pytorch --cuda --push.*pip install sagemaker-core"):
        estimator.fit()
    ecr, manifest = session.client("ecr"), {"mediaType": "application/vnd.docker.distribution.manifest.v2+json"}
    ecr.create_repository(repositoryName="tensortap-pytorch")
    ecr.put_image(repositoryName="tensortap-pytorch", imageTag="0.1.0", imageManifest=json.dumps(manifest))
    with pytest.raises(ConfigError, match="--cuda"):  # the image for the CPU will not do for this instance
        estimator.fit()
    cpu = make(image_uri=None, instance_type="ml.m5.large", sagemaker_session=session).training_image_uri()
    assert cpu == f"{ACCOUNT}.dkr.ecr.eu-west-1.amazonaws.com/tensortap-pytorch:0.1.0"
    ecr.put_image(repositoryName="tensortap-pytorch", imageTag="0.1.0-cuda", imageManifest=json.dumps(manifest))
    estimator.fit(wait=False)
    image = platform.request["AlgorithmSpecification"]["TrainingImage"]
    assert image == f"{cpu}-cuda"
    assert platform.request["RoleArn"] == arn
    assert estimator.model_data.startswith(f"s3://sagemaker-eu-west-1-{ACCOUNT}/train-")


def test_what_sagemaker_would_refuse_is_refused_before_any_upload(make, platform, s3_bucket) -> None:
    cases = [
        ({"environment": {"TOKEN": "secret" * 86}}, "environment['TOKEN'] has 516 characters, and the limit is 512"),
        ({"environment": {"A-B": "1"}}, "The name 'A-B' in environment does not have the form"),
        ({"hyperparameters": {"a": "secret" * 500}}, "hyperparameters['a'] has 3002 characters"),
        ({"hyperparameters": {f"h{n}": n for n in range(100)}}, "entries, and the limit is 100"),
        ({"tags": {f"t{n}": "" for n in range(51)}}, "tags has 51 entries"),
        ({"tags": {"a": "b,c"}}, "tags[0].Value does not have the form"),
        ({"tags": [{"Name": "a"}]}, 'Missing required parameter in Tags[0]: "Key"'),
        ({"instance_type": "ml.g5.xlrage"}, "Did you mean 'ml.g5.xlarge'?"),
        ({"image_uri": None, "instance_type": "ml.trn1.2xlarge"}, "no default image for ml.trn1.2xlarge"),
        ({"image_uri": f"{REGISTRY}/pytorch-training:1.13-gpu-py39"}, "has the Python py39"),
        ({"max_retry_attempts": 31}, "max_retry_attempts.MaximumRetryAttempts is 31, and the limit is 30"),
        ({"fit": {"inputs": TrainingInput(s3_bucket, "Sharded")}}, "'Sharded', which it does not know"),
        ({"volume_size": "big"}, "VolumeSizeInGB"),
        ({"role": "arn:aws:iam::1:user/me"}, "arn:aws:iam::ACCOUNT:role/NAME"),
        ({"subnets": ["subnet-1"]}, "both subnets and security_group_ids"),
        ({"use_spot_instances": True}, "at least max_run"),
        ({"max_wait": 100}, "use_spot_instances=True"),
        ({"output_path": "here"}, "output_path is 'here', which SageMaker cannot reach"),
        ({"debugger_hook_config": DebuggerHookConfig("here")}, "s3_output_path is 'here'"),
        ({"rules": [Rule.sagemaker(rule_configs.similar_across_runs(), None, None, None, ["."])]}, "Copy it to S3"),
        ({"fit": {"job_name": "a_b"}}, "job_name does not have the form"),
        ({"fit": {"inputs": {f"c{n}": s3_bucket for n in range(20)}}}, "inputs has 21 entries"),
        ({"fit": {"inputs": {"tensortap_files": s3_bucket}}}, "tensortap's own"),
    ]
    session = boto3.Session()
    for options, message in cases:
        fit = options.pop("fit", {})
        with pytest.raises(ConfigError, match=re.escape(message)) as raised:
            make(sagemaker_session=session, **options).fit(**fit)
        assert "secret" not in str(raised.value)
    assert (platform.jobs, open_store(s3_bucket).list("")) == ({}, {})


@pytest.mark.parametrize(
    ("lacking", "message"), [("AWS_DEFAULT_REGION", "region"), ("AWS_ACCESS_KEY_ID", "credentials")]
)
def test_missing_aws_settings_are_named(make, monkeypatch, lacking, message) -> None:
    monkeypatch.delenv(lacking)
    with pytest.raises(ConfigError, match=message):
        make().fit()


def test_the_launcher_takes_aws_region_too(make, platform, monkeypatch) -> None:
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    make().fit(wait=False)
    assert platform.request["HyperParameters"]["sagemaker_region"] == '"eu-west-1"'


def test_a_host_says_nothing_if_another_has_stopped_the_job_first(make, platform, monkeypatch, capsys) -> None:
    job, theirs = started(make(), platform)
    monkeypatch.setenv("TRAINING_JOB_ARN", job.describe()["TrainingJobArn"])
    capsys.readouterr()
    for _host in range(2):
        stop_this_job()
    assert (theirs.stopping.is_set(), platform.calls["StopTrainingJob"], capsys.readouterr().err) == (True, 2, "")


def test_the_trial_is_read_with_the_sessions_credentials(make, platform, monkeypatch) -> None:
    session = boto3.Session(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
    estimator = make(sagemaker_session=session)
    started(estimator, platform)
    record_sample(path := estimator.latest_job_debugger_artifacts_path())
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert create_trial(path).status == "completed"
    with pytest.raises(TensortapError, match="no AWS credentials"):
        create_trial(f"{path}-of-another-job")


def test_a_refused_job_can_be_tried_again_and_a_running_one_keeps_its_code(make, platform, s3_bucket) -> None:
    platform.faults["CreateTrainingJob"] = ["ResourceLimitExceeded", *["ThrottlingException"] * 2, "Lost"]
    with pytest.raises(TensortapError, match=r"ResourceLimitExceeded.*Service Quotas"):
        make().fit(job_name="once")
    make().fit(job_name="once", wait=False)
    assert platform.calls["CreateTrainingJob"] == 5
    write_script("train.py", "another")
    with pytest.raises(ConfigError, match="already has a job once"):
        make().fit(job_name="once")
    with pytest.raises(TensortapError, match="Choose another job_name"):
        make(output_path=f"{s3_bucket}/elsewhere").fit(job_name="once")
    assert archive(f"{s3_bucket}/out/once/source/", "sourcedir.tar.gz") == {"train.py": b"print('trained')"}


def test_every_line_of_every_host_is_shown_once(make, platform, capsys) -> None:
    job, theirs = started(make(instance_count=2), platform)
    lines = {host: [f"{host} line {n}" for n in range(1300)] for host in ("algo-1", "algo-2")}
    platform.log(f"{job.name}/algo-1-1700000000", lines["algo-1"][:70])
    platform.log(f"{job.name}-too/algo-1-1700000000", ["of another job"])
    platform.faults = {"GetLogEvents": [None, "InternalFailure"], "DescribeTrainingJob": ["InternalFailure"]}
    with pytest.raises(TimeoutError):
        job.wait(timeout=3)
    during = capsys.readouterr().out
    assert during.count("\n") == 70
    platform.log(f"{job.name}/algo-1-1700000000", lines["algo-1"][70:])
    platform.log(f"{job.name}/algo-2-1700000000", lines["algo-2"])
    platform.faults["GetLogEvents"] = ["InvalidParameterException"]  # the token has expired
    theirs.end("Completed")
    job.wait()
    shown = sorted((during + capsys.readouterr().out).splitlines(), key=lambda line: line.split()[0])
    assert shown == [f"[{host}] {line}" for host in lines for line in lines[host]]


def test_endings_that_only_the_platform_knows_are_explained(make, platform, capsys) -> None:
    job, theirs = started(make(), platform)
    platform.faults["DescribeLogStreams"] = ["AccessDeniedException"]
    theirs.end("Stopped", SecondaryStatus="MaxRuntimeExceeded")
    job.stop()
    job.wait()
    said = capsys.readouterr().err
    assert "log is not shown" in said
    assert "was stopped. The job ran for its max_run." in said
    theirs.end("Failed", FailureReason="AlgorithmError: , exit code: 137")
    with pytest.raises(JobFailed, match="SIGKILL"):
        job.wait()
    theirs.end("Deleting")
    with pytest.raises(JobFailed, match="deleting the job"):
        job.wait()


def test_an_attached_job_can_be_read_stopped_and_run_again(make, platform, s3_bucket) -> None:
    first = make(
        hyperparameters={"id": "007"},
        arguments=["--flag"],
        environment={"A": "1"},
        distribution=TORCHRUN,
        tags={"team": "vision"},
        max_retry_attempts=2,
        model_uri=f"{s3_bucket}/model.tar.gz",
        metric_definitions=[{"Name": "loss", "Regex": "loss=(.+)"}],
        debugger_hook_config=DebuggerHookConfig(f"{s3_bucket}/runs", None, {"save_interval": 5}),
        rules=[Rule.sagemaker(rule_configs.dead_relu())],
        tensorboard_output_config=TensorBoardOutputConfig(f"{s3_bucket}/boards", "/board"),
    )
    job, theirs = started(first, platform, f"{s3_bucket}/data")
    assert theirs.request["TensorBoardOutputConfig"] == {"S3OutputPath": f"{s3_bucket}/boards", "LocalPath": "/board"}
    attached = PyTorch.attach(job.name)
    assert attached.latest_job_tensorboard_artifacts_path() == f"{s3_bucket}/boards/{job.name}/tensorboard-output"
    assert (attached.model_data, attached.hyperparameters()) == (first.model_data, {"id": "007"})
    assert attached.latest_job_debugger_artifacts_path() == f"{s3_bucket}/runs/{job.name}/debug-output"
    attached.latest_training_job.stop()
    assert [rule["RuleEvaluationStatus"] for rule in attached.latest_training_job.rule_job_summary()] == ["Stopping"]
    assert theirs.stopping.is_set()

    again, _ = started(attached, platform, f"{s3_bucket}/data")
    request = json.loads(json.dumps(platform.request).replace(again.name, job.name))
    assert request == theirs.request
    with pytest.raises(ConfigError, match="has no job 'absent' in us-east-1"):
        Estimator.attach("absent")


def test_an_image_with_its_own_code_keeps_its_entry_point_and_is_told_of_the_config(make, platform, s3_bucket) -> None:
    Estimator(IMAGE, ROLE, 1, "ml.m5.large", output_path=s3_bucket).fit(wait=False)
    (channel,) = platform.request["InputDataConfig"]
    assert "ContainerEntrypoint" not in platform.request["AlgorithmSpecification"]
    (name,) = open_store(channel["DataSource"]["S3DataSource"]["S3Uri"]).list("")
    assert platform.request["Environment"] == {
        "TENSORTAP_CONFIG": f"/opt/ml/input/data/{channel['ChannelName']}/{name}"
    }


def test_ctrl_c_leaves_the_job_running(make, platform) -> None:
    job, theirs = started(make(), platform)
    platform.log(f"{job.name}/algo-1-1700000000", ["ready"])
    code = f"from tensortap.sdk import Estimator; Estimator.attach({job.name!r}).logs()"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        os.kill(launcher.pid, signal.SIGINT)
        assert "The job goes on" in launcher.communicate(timeout=60)[1]
    assert not theirs.stopping.is_set()


def test_a_webhook_reaches_the_job_in_no_stored_object(make, platform, s3_bucket) -> None:
    url = "http://127.0.0.1:9/hooks/made-up"
    rules = [Rule.diagnosis("non_finite", actions=rule_configs.Webhook(url))]
    job, sent = started(make(rules=rules), platform)
    store = open_store(s3_bucket)
    stored = {key: store.read(key) for key in store.list("")}
    assert not any(b"made-up" in data for data in stored.values())
    (config,) = (json.loads(data) for key, data in stored.items() if key.endswith("debughookconfig.json"))
    assert rules_of(with_webhooks(config, sent.request["Environment"]))[0].webhooks == (url,)
    assert PyTorch.attach(job.name).latest_training_job._plan.rules[0].webhooks == (url,)


@pytest.mark.parametrize(
    ("members", "setting"),
    [
        ({"EnableNetworkIsolation": True}, "network isolation"),
        ({"HyperParameters": {"sagemaker_mpi_enabled": "true"}}, "workers for MPI"),
        (
            {"AlgorithmSpecification": {"TrainingImage": IMAGE, "ContainerEntrypoint": ["bash"]}},
            "entry point of its own",
        ),
        ({"ResourceConfig": None, "StoppingCondition": None}, "no single instance type"),
    ],
)
def test_a_job_that_we_cannot_repeat_can_be_followed_but_not_fitted(make, platform, members, setting) -> None:
    job, theirs = started(make(), platform)
    theirs.state |= members
    attached = Estimator.attach(job.name)
    assert attached.latest_training_job.describe()["TrainingJobStatus"] == "InProgress"
    with pytest.raises(ConfigError, match=setting):
        attached.fit()
    assert len(platform.jobs) == 1


def test_an_uncompressed_model_is_a_folder(make, platform, s3_bucket) -> None:
    job, theirs = started(make(disable_output_compression=True), platform)
    assert theirs.request["OutputDataConfig"]["CompressionType"] == "NONE"
    assert Estimator.attach(job.name).model_data == f"{s3_bucket}/out/{job.name}/output/model/"


def test_a_reader_waits_for_the_trial_only_while_its_job_may_start_one(make, platform) -> None:
    estimator = make()
    _, theirs = started(estimator, platform)
    path = estimator.latest_job_debugger_artifacts_path()
    with pytest.raises(TrialNotFound, match=r"after 0\.3 s"):
        create_trial(path, timeout=0.3)
    threading.Timer(0.5, theirs.end, ["Failed"]).start()
    with pytest.raises(TrialNotFound, match="its job ended without one"):
        create_trial(path)


def test_the_execution_role_is_the_one_that_we_run_as(platform, capsys) -> None:
    assert get_execution_role() is None
    assert "is not a role" in capsys.readouterr().err
    role = platform.client("iam").create_role(RoleName="Notebook", Path="/team/", AssumeRolePolicyDocument="{}")["Role"]
    keys = platform.client("sts").assume_role(RoleArn=role["Arn"], RoleSessionName="one")["Credentials"]
    session = boto3.Session(keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"])
    assert get_execution_role(session) == f"arn:aws:iam::{ACCOUNT}:role/team/Notebook"
