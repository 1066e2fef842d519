"""instance_type="ml.*": the job runs on SageMaker."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensortap.containers.images.push import ECR_IMAGE
from tensortap.containers.messages import say
from tensortap.core.errors import ConfigError
from tensortap.core.stores import is_s3
from tensortap.sdk.backends import Backend, JobSettings
from tensortap.sdk.backends.cloud import CloudSettings
from tensortap.sdk.backends.sagemaker.attaching import read_plan
from tensortap.sdk.backends.sagemaker.aws import Aws, AwsError
from tensortap.sdk.backends.sagemaker.defaults import job_defaults, with_defaults
from tensortap.sdk.backends.sagemaker.images import check_python, choose_image
from tensortap.sdk.backends.sagemaker.job import SageMakerJob
from tensortap.sdk.backends.sagemaker.limits import check_request
from tensortap.sdk.backends.sagemaker.request import S3Inputs, create_request
from tensortap.sdk.backends.sagemaker.uploads import files_to_upload
from tensortap.sdk.debugger.official_objects import is_official
from tensortap.sdk.job import TrainingJob
from tensortap.sdk.plan import JobPlan


class SageMakerBackend(Backend):
    def validate(self, settings: JobSettings) -> None:
        if is_official(self.session, "LocalSession"):
            raise ConfigError(
                f"instance_type {settings.instance_type!r} starts a job on SageMaker, but sagemaker_session is a "
                'LocalSession. Use instance_type="local", or a Session.'
            )
        with_defaults(settings.cloud, self.session, settings.instance_type).check(settings.max_run)
        for argument, path in {**settings.outputs, "code_location": settings.cloud.code_location}.items():
            if path is not None and not is_s3(str(path)):
                raise ConfigError(f"{argument} is {str(path)!r}, which SageMaker cannot reach. Give an s3:// path.")

    def default_output(self) -> str:
        session = self.session if hasattr(self.session, "default_bucket") else None
        if session is None:
            return f"s3://{Aws(self.session).own_bucket()}"
        return f"s3://{session.default_bucket()}/{getattr(session, 'default_bucket_prefix', None) or ''}"

    def default_image(self, settings: JobSettings, framework: str, version: str | None, python: str | None) -> str:
        aws = Aws(self.session)
        role = aws.role_arn(str(with_defaults(settings.cloud, self.session, settings.instance_type).role))
        return choose_image(aws, role, framework, version, python, settings.instance_type)

    def start(self, plan: JobPlan) -> TrainingJob:
        """Checks the whole request, then uploads the files and creates the job."""
        aws = Aws(self.session)
        for rule in plan.rules:
            if local := next((path for path in rule.other_trials if not is_s3(path)), None):
                raise ConfigError(f"{rule.name} compares with {local}, which SageMaker cannot reach. Copy it to S3.")
        plan = self._completed(plan, aws)
        if plan.gpus is not None or plan.shm_size is not None:
            say("gpus and shm_size have no effect on SageMaker, where the job has the whole instance.")
        places = S3Inputs.of(plan)
        request = create_request(plan, places, aws.region)
        check_request(request, aws.client("sagemaker").meta.service_model)
        if not (ECR_IMAGE.fullmatch(str(plan.image)) or plan.cloud["training_repository_access_mode"] == "Vpc"):
            say(f"SageMaker takes images from ECR, and {plan.image} is not there. Use `tensortap build --push`.")
        _check_unused(aws, plan, places)
        with tempfile.TemporaryDirectory(prefix="tensortap-") as scratch:
            aws.upload(files_to_upload(plan, places, Path(scratch)), plan.cloud["output_kms_key"])
        try:
            aws.call("sagemaker", "create_training_job", **request)
        except AwsError:
            if not (places.own_files and _was_created(aws, request)):
                raise
        trial = f" Its trial is {plan.trial}" if plan.trial else ""
        say(f"Started the job {plan.name} on SageMaker, in {plan.image}.{trial}")
        return SageMakerJob(plan, aws)

    def _completed(self, plan: JobPlan, aws: Aws) -> JobPlan:
        """The plan with the session's defaults, the role's ARN and an image."""
        cloud = with_defaults(CloudSettings(**plan.cloud), self.session, plan.instance_type)
        role = aws.role_arn(str(cloud.role))
        versions = (plan.framework_version, plan.py_version)
        image = plan.image or choose_image(aws, role, str(plan.framework), *versions, plan.instance_type)
        if plan.source:
            check_python(image)
        variables = plan.environment or dict(job_defaults(self.session).get("Environment", {}))
        settings = {**dataclasses.asdict(cloud), "role": role}
        return dataclasses.replace(plan, cloud=settings, image=image, environment=variables)

    def attach(self, job_name: str) -> TrainingJob:
        aws = Aws(self.session)
        return SageMakerJob(read_plan(aws, job_name), aws)


def _was_created(aws: Aws, request: Mapping[str, Any]) -> bool:
    """Whether the job exists though the call failed. A job that reads the files we just uploaded is ours."""
    with suppress(AwsError):
        return _inputs(aws.describe_job(request["TrainingJobName"]) or {}) == _inputs(request)
    return False


def _inputs(job: Mapping[str, Any]) -> list[str | None]:
    return [one["DataSource"].get("S3DataSource", {}).get("S3Uri") for one in job.get("InputDataConfig", ())]


def _check_unused(aws: Aws, plan: JobPlan, places: S3Inputs) -> None:
    """A job that is still running would lose its code to ours. Files left by a refused request are replaced."""
    if places.own_files and aws.holds_objects(places.own_files) and aws.describe_job(plan.name):
        raise ConfigError(f"SageMaker already has a job {plan.name}. Choose another job_name, or use attach().")
    for place in filter(None, (plan.output, plan.trial)):
        if aws.holds_objects(place):
            raise ConfigError(f"{place} already holds the results of a job. Choose another job_name.")
