"""Publishes an image, by default to the Elastic Container Registry (ECR) of the user's AWS account."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable
from contextlib import suppress

from botocore.exceptions import BotoCoreError, ClientError
from docker.utils import parse_repository_tag

from tensortap.containers.images.engine import EngineError, connect
from tensortap.core.stores.s3 import default_session

#: An image in ECR. The groups are its registry, that registry's account and region, and its repository.
ECR_IMAGE = re.compile(r"((\d{12})\.dkr\.ecr(?:-fips)?\.([a-z0-9-]+)\.amazonaws\.com(?:\.cn)?)/([^:@]+).*")


class PushTarget:
    """The registry for a tag. It logs in at once, so that no image is built that cannot be pushed.

    A tag with no slash goes to ECR. Other registries get the credentials that `docker login` has stored.
    """

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self.name = tag
        self._login: dict[str, str] | None = None
        if (named := ECR_IMAGE.fullmatch(tag)) or "/" not in tag:
            try:
                self._log_in_to_ecr(named)
            except (BotoCoreError, ClientError) as error:
                raise EngineError(
                    f"Cannot push {tag} to ECR: {error} Check the AWS credentials, their permissions and the region, "
                    "or name another registry with --tag REGISTRY/NAME."
                ) from None

    def _log_in_to_ecr(self, named: re.Match[str] | None) -> None:
        ecr = default_session().client("ecr", named[3] if named else None)
        (access,) = ecr.get_authorization_token()["authorizationData"]
        user, _, password = base64.b64decode(access["authorizationToken"]).decode().partition(":")
        self._login = {"username": user, "password": password}
        if not named:
            self.name = f"{access['proxyEndpoint'].rpartition('://')[2]}/{self._tag}"
        repository = named[4] if named else parse_repository_tag(self._tag)[0]
        account = {"registryId": named[2]} if named else {}
        try:
            ecr.describe_repositories(repositoryNames=[repository], **account)
        except ecr.exceptions.RepositoryNotFoundException:
            with suppress(ecr.exceptions.RepositoryAlreadyExistsException):
                ecr.create_repository(repositoryName=repository, **account)

    def push(self, show: Callable[[str], None]) -> None:
        repository, version = parse_repository_tag(self.name)
        with connect() as client:
            client.api.tag(self._tag, repository, version)
            for event in client.api.push(repository, version or "latest", True, self._login, decode=True):
                if "error" in event:
                    advice = "Check the permissions to push." if self._login else "Check the tag, and `docker login`."
                    raise EngineError(f"Cannot push {self.name}: {event['error']}. {advice}")
                show(" ".join(filter(None, map(event.get, ("id", "status", "progress")))))
