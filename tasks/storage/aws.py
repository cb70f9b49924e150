"""What the storage library cannot do, through Amazon's own: profiles, and keys with odd names."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}


def has_profile(variables: Mapping[str, str]) -> bool:
    files = (Path(variables.get(name, usual)).expanduser() for name, usual in _FILES.items())
    is_named = variables.get("AWS_PROFILE") or variables.get("AWS_DEFAULT_PROFILE")
    return bool(is_named) or any(file.is_file() for file in files)


def allows_instance_role(variables: Mapping[str, str]) -> bool:
    return variables.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false"


class Aws:
    """The settings that other AWS tools would use in this process."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        # It takes a fifth of a second to import.
        from botocore.configprovider import ConfiguredEndpointProvider
        from botocore.session import Session

        self._variables = variables
        with _as_os_error():
            self._session = session = Session()
            profile = session.get_scoped_config()
            if not allows_instance_role(variables):
                session.get_component("credential_provider").remove("iam-role")
            self.region = variables.get("AWS_REGION") or session.get_config_variable("region")
            configured = ConfiguredEndpointProvider(session.full_config, profile, "s3")
            self.endpoint = variables.get("AWS_ENDPOINT") or configured.provide()

    def credential_provider(self) -> Callable[[], Any] | None:
        """Give a function that fetches keys, which a role or a single sign-on keeps renewing."""
        with _as_os_error():
            credentials = self._session.get_credentials()

        def provide() -> dict[str, Any]:
            with _as_os_error():
                keys = credentials.get_frozen_credentials()
            return {
                "access_key_id": keys.access_key,
                "secret_access_key": keys.secret_key,
                "token": keys.token,
                "expires_at": datetime.now(UTC) + timedelta(minutes=9),
            }

        return provide if credentials and provide() else None

    def listing(self, bucket: str, prefix: str, delimiter: str) -> Iterator[dict[str, Any]]:
        """List page by page, with every key as it is."""
        from botocore import UNSIGNED
        from botocore.config import Config

        is_public = self._variables.get("AWS_SKIP_SIGNATURE") == "true"
        config = Config(signature_version=UNSIGNED if is_public else None, defaults_mode="legacy")
        with _as_os_error():
            client = self._session.create_client(
                "s3", self.region or "us-east-1", endpoint_url=self.endpoint, config=config
            )
            pages = client.get_paginator("list_objects_v2")
            yield from pages.paginate(Bucket=bucket, Prefix=prefix, Delimiter=delimiter)


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Give only the kind of error, since its text may quote a secret or a patient's folder."""
    from botocore.exceptions import BotoCoreError, ClientError, ProfileNotFound

    try:
        yield
    except ProfileNotFound:
        raise OSError("AWS_PROFILE names a profile that ~/.aws lacks. Correct it") from None
    except (BotoCoreError, ClientError) as error:
        raise OSError(
            f"The AWS settings cannot be used ({type(error).__name__}). Check them with "
            "`aws s3 ls`, and sign in again if they have expired"
        ) from None
