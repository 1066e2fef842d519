"""Has a job's S3 paths reached with the credentials of its `sagemaker_session`, and not with the default ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tensortap.core import launched

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def use_session_for(paths: Iterable[str], session: Any) -> None:
    """Applies to this process, so also to `create_trial`."""
    if _has_own_settings(session):
        for path in paths:
            launched.use_session(path, session.boto_session)


def with_session(variables: Mapping[str, str], session: Any) -> dict[str, str]:
    """The environment in which another process has the session's region and credentials."""
    if not _has_own_settings(session):
        return dict(variables)
    import boto3

    own = session.boto_session
    default = boto3.session.Session()
    if own.profile_name != default.profile_name:  # then its credentials can be renewed there too
        settings = {"AWS_PROFILE": own.profile_name, "AWS_DEFAULT_PROFILE": None, **dict.fromkeys(_KEYS)}
    elif _source_of(own) not in (None, _source_of(default)):
        keys = own.get_credentials().get_frozen_credentials()
        settings = dict(zip(_KEYS, (keys.access_key, keys.secret_key, keys.token), strict=True))
    else:
        settings = {}
    settings["AWS_DEFAULT_REGION"] = own.region_name or variables.get("AWS_DEFAULT_REGION")
    return {name: value for name, value in {**variables, **settings}.items() if value is not None}


def _has_own_settings(session: Any) -> bool:
    return session is not None and not getattr(session, "has_default_settings", False)


def _source_of(boto_session: Any) -> str | None:
    credentials = boto_session.get_credentials()
    return credentials.method if credentials else None
