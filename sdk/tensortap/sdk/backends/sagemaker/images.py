"""Chooses the image of a job on SageMaker: one of AWS's deep learning containers, or ours in the user's registry."""

from __future__ import annotations

import re
from types import ModuleType

from packaging.version import Version

from tensortap.containers.images.frameworks import OLDEST_PYTHON, Framework, find_framework, python_of
from tensortap.containers.messages import say
from tensortap.core.errors import ConfigError
from tensortap.sdk.backends.sagemaker.aws import Aws, AwsError
from tensortap.sdk.backends.sagemaker.defaults import sdk_module

_AWS_IMAGE = re.compile(r".*/[\w-]+-training[\w-]*:.*-(py\d+)(-.*)?")


def choose_image(
    aws: Aws, role: str, name: str, version: str | None, py_version: str | None, instance_type: str
) -> str:
    """With a `version`, AWS's image goes before ours. Without one, ours goes before AWS's newest."""
    family = instance_type.removeprefix("ml.")
    if family.startswith(("trn", "inf")):
        raise ConfigError(f"tensortap has no default image for {instance_type}. Give an image_uri, or use a GPU.")
    framework = find_framework(name)
    # AWS's list does not tell which Python its images of XGBoost have.
    table = None if name == "xgboost" else sdk_module("image_uris")
    offered = _offered(table, framework) if table else {}
    theirs = _aws_image(table, offered, name, version, py_version, instance_type, aws.region) if table else None
    if theirs and version:
        return theirs
    advice = _aws_advice(table, offered, name)
    try:
        ours = framework.variant(version, py_version, cuda=family.startswith(("g", "p")))
    except ConfigError as error:
        raise ConfigError(f"{error} {advice}") from None
    image = _in_ecr(aws, role, ours)
    if _exists(aws, role, ours, image):
        return image
    if theirs:
        return theirs
    raise ConfigError(
        f"There is no image {image}. Publish it with `{ours.build_command} --push`, or give an image_uri. {advice}"
    )


def check_python(image: str) -> None:
    """Refuses one of AWS's images in which tensortap cannot start, before an instance is paid for."""
    if (found := _AWS_IMAGE.fullmatch(image)) and not _is_new_enough(found[1]):
        raise ConfigError(
            f"The image {image} has the Python {found[1]}, but tensortap needs 3.10 or later. Use a later "
            "framework_version, or an image from `tensortap build --push`."
        )


def _is_new_enough(py_version: str) -> bool:
    return (python_of(py_version) or (0, 0)) >= OLDEST_PYTHON


def _offered(table: ModuleType, framework: Framework) -> dict[str, list[str]]:
    """The versions of AWS's images that tensortap runs in, oldest first, with their Pythons. Aliases come last."""
    config = table.config_for_framework(framework.name)["training"]
    offered = {}
    for version in sorted(config["versions"], key=Version):
        pythons = [python for python in config["versions"][version].get("py_versions", ()) if _is_new_enough(python)]
        if pythons and framework.supports(version):
            offered[version] = pythons
    aliases = sorted(config["version_aliases"].items(), key=lambda item: Version(item[0]))
    return offered | {alias: offered[version] for alias, version in aliases if version in offered}


def _aws_image(
    table: ModuleType,
    offered: dict[str, list[str]],
    name: str,
    version: str | None,
    py_version: str | None,
    instance_type: str,
    region: str,
) -> str | None:
    matches = [
        (known, python)
        for known, pythons in offered.items()
        for python in pythons
        if version in (None, known) and py_version in (None, "py3", python)
    ]
    if not matches:
        return None
    try:
        return str(table.retrieve(name, region, *matches[-1], instance_type=instance_type, image_scope="training"))
    except ValueError as error:
        raise ConfigError(
            f"AWS has no image of {name} {matches[-1][0]} for {instance_type} in {region}. Give an image_uri. {error}"
        ) from None


def _aws_advice(table: ModuleType | None, offered: dict[str, list[str]], name: str) -> str:
    if name == "xgboost":
        return "AWS's images of XGBoost are used only as an image_uri, and need Python 3.10 or later."
    if table is None:
        return "To use AWS's images, `pip install sagemaker-core six`, which brings their list."
    if not offered:
        return f"AWS's images of {name} all have a Python before 3.10, in which tensortap cannot run."
    series = [f"{version} ({', '.join(pythons)})" for version, pythons in offered.items() if version.count(".") == 1]
    return f"AWS's images that tensortap runs in are {', '.join(series)}."


def _in_ecr(aws: Aws, role: str, framework: Framework) -> str:
    domain = "amazonaws.com.cn" if aws.region.startswith("cn-") else "amazonaws.com"
    return f"{_account(role)}.dkr.ecr.{aws.region}.{domain}/{framework.tag}"


def _exists(aws: Aws, role: str, framework: Framework, image: str) -> bool:
    """True also if this user may not ask, since it is the role that must be able to read the image."""
    repository, _, tag = framework.tag.partition(":")
    try:
        aws.call(
            "ecr", "describe_images", registryId=_account(role), repositoryName=repository, imageIds=[{"imageTag": tag}]
        )
    except AwsError as error:
        if error.code.endswith("NotFoundException"):
            return False
        say(f"Cannot check that {image} exists. `{framework.build_command} --push` publishes it. {error}")
    return True


def _account(role: str) -> str:
    return role.split(":")[4]
