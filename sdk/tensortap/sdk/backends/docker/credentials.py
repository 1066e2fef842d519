"""Hands this user's AWS settings to a container, which has neither their profiles nor their single sign-on."""

from __future__ import annotations

import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from tensortap.core import environment
from tensortap.core.aws import region_from_environment

#: Where the container mounts the folder that `aws_variables` writes.
INSIDE = "/run/tensortap/aws"
#: These variables go to the container as they are.
_PASSED_ON = ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED", "AWS_REQUEST_CHECKSUM_CALCULATION", environment.KMS_KEY)
#: botocore's settings, from the environment or a profile, that decide whether an S3 server takes a request.
_SETTINGS = (
    "request_checksum_calculation",
    "response_checksum_validation",
    "use_dualstack_endpoint",
    "use_fips_endpoint",
)
_RENEW_SECONDS = 5.0
#: boto3 asks again from 15 minutes before the expiry that it was told, so this has it do that about once a minute.
_STATED_LIFE = timedelta(minutes=16)


@contextmanager
def aws_variables(folder: Path) -> Iterator[dict[str, str]]:
    """Credentials that expire are kept fresh in `folder`, where the container reads them as a credential process."""
    import botocore.session
    from botocore.credentials import RefreshableCredentials

    session = botocore.session.get_session()
    variables = {name: os.environ.get(name) for name in _PASSED_ON}
    variables |= _server_variables(session, folder)
    profile = _profile_lines(session)
    credentials = session.get_credentials()
    ended = threading.Event()
    if isinstance(credentials, RefreshableCredentials):
        _write(credentials, folder)
        profile.append(f"credential_process = cat {INSIDE}/credentials.json")
        threading.Thread(target=_renew, args=(credentials, folder, ended), daemon=True).start()
    elif credentials:
        frozen = credentials.get_frozen_credentials()
        variables["AWS_ACCESS_KEY_ID"] = frozen.access_key
        variables["AWS_SECRET_ACCESS_KEY"] = frozen.secret_key
        variables["AWS_SESSION_TOKEN"] = frozen.token
    (folder / "config").write_text("\n".join(["[default]", *profile, ""]))
    variables |= {"AWS_CONFIG_FILE": f"{INSIDE}/config", "AWS_SDK_LOAD_CONFIG": "1"}
    try:
        yield {name: value for name, value in variables.items() if value}
    finally:
        ended.set()


def _server_variables(session: Any, folder: Path) -> dict[str, str | None]:
    """The region, an endpoint that is not the region's usual one, and the certificates by which to trust it."""
    from botocore.config import Config

    region = region_from_environment() or session.get_config_variable("region")
    endpoint = session.create_client("s3", region).meta.endpoint_url
    unconfigured = Config(ignore_configured_endpoint_urls=True)  # type: ignore[call-arg]
    usual = session.create_client("s3", region, config=unconfigured).meta.endpoint_url
    variables = {"AWS_DEFAULT_REGION": region, "AWS_ENDPOINT_URL_S3": None if endpoint == usual else endpoint}
    bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    if bundle and os.path.isfile(bundle):
        shutil.copyfile(bundle, folder / "certificates.pem")
        variables["AWS_CA_BUNDLE"] = f"{INSIDE}/certificates.pem"
    return variables


def _profile_lines(session: Any) -> list[str]:
    settings = {name: session.get_config_variable(name) for name in _SETTINGS}
    lines = [f"{name} = {str(value).lower()}" for name, value in settings.items() if value]
    if s3 := session.get_config_variable("s3"):
        lines += ["s3 =", *(f"  {name} = {value}" for name, value in s3.items())]
    return lines


def _renew(credentials: Any, folder: Path, ended: threading.Event) -> None:
    while not ended.wait(_RENEW_SECONDS):
        with suppress(Exception):  # the user may log in again; until then, the upload warns of what it is refused
            _write(credentials, folder)


def _write(credentials: Any, folder: Path) -> None:
    frozen = credentials.get_frozen_credentials()
    document = {
        "Version": 1,
        "AccessKeyId": frozen.access_key,
        "SecretAccessKey": frozen.secret_key,
        "SessionToken": frozen.token,
        "Expiration": (datetime.now(timezone.utc) + _STATED_LIFE).isoformat(timespec="seconds"),
    }
    partial = folder / "partial"
    partial.touch(0o600)
    partial.write_text(json.dumps(document))
    partial.replace(folder / "credentials.json")
