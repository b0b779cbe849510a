"""AWS credentials, found as the AWS CLI finds them, for S3 and for Amazon's OpenSearch."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from histvault.errors import BadInput, Outage, Refusal, needs_extra

_OF_THE_MACHINE = ("container-role", "iam-role")
_OPT_IN = "set HISTVAULT_CLOUD_CREDENTIALS=true to use the machine's role"


class Keys(NamedTuple):
    """What signs a request."""

    access_key: str
    secret_key: str
    token: str | None


class AwsCredentials:
    """A source of keys. botocore is slow to load, so it is left out if variables hold them."""

    def __init__(self, profile: str | None, region: str | None, *, of_the_machine: bool) -> None:
        """`of_the_machine` allows asking a metadata address."""
        self._name = f"AWS credentials of the profile {profile!r}" if profile else "AWS credentials"
        self._of_the_machine = of_the_machine
        self._lock = threading.Lock()
        self._found: Any = None
        self.fixed = None if profile else _from_variables()
        if not self.fixed:
            with needs_extra("s3"), self._explained():
                self._session = _session(profile, region, of_the_machine)
            if not of_the_machine:
                self._find()

    def keys(self) -> Keys:
        """Blocks while it renews them. Raises ServiceError, or BadInput if there are none."""
        if self.fixed:
            return self.fixed
        with self._explained():
            frozen = (self._found or self._find()).get_frozen_credentials()
        return Keys(frozen.access_key, frozen.secret_key, frozen.token)

    def _find(self) -> Any:
        with self._lock, self._explained():
            self._found = self._session.get_credentials()
        if self._found is None:
            raise BadInput(
                f"No {self._name} were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                f"name a profile that has some{'' if self._of_the_machine else f', or {_OPT_IN}'}."
            )
        return self._found

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from botocore import exceptions

        try:
            yield
        except (exceptions.ProfileNotFound, exceptions.ConfigParseError) as error:
            raise BadInput(f"{self._name}: {error}") from None
        except exceptions.ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            is_passing = status >= 500 or "Throttling" in str(error)
            raise (Outage if is_passing else Refusal)(self._name, error) from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise Outage(self._name, error) from None
        except (exceptions.BotoCoreError, OSError, ValueError, KeyError, RuntimeError) as error:
            # botocore reports all that a container's agent does as one kind of error.
            is_passing = bool(re.search("Received error when|response (5..|429)", str(error)))
            raise (Outage if is_passing else Refusal)(self._name, error) from None


def _from_variables() -> Keys | None:
    env = os.environ
    access_key = env.get("AWS_ACCESS_KEY_ID") or env.get("AWS_ACCESS_KEY")
    secret_key = env.get("AWS_SECRET_ACCESS_KEY") or env.get("AWS_SECRET_KEY")
    if not (access_key and secret_key):
        return None
    return Keys(access_key.strip(), secret_key.strip(), env.get("AWS_SESSION_TOKEN") or None)


def _session(profile: str | None, region: str | None, of_the_machine: bool) -> Any:
    import botocore.config
    import botocore.session

    session = botocore.session.Session(profile=profile)
    if region:
        session.set_config_variable("region", region)
    # The mode "auto" asks the metadata address for the region.
    session.set_config_variable("defaults_mode", "legacy")
    session.set_default_client_config(
        botocore.config.Config(connect_timeout=5, read_timeout=10, retries={"max_attempts": 1})
    )
    if not of_the_machine:
        _refuse_roles_of_the_machine(session)
    # Whoever names a profile does not want to sign as the machine when that profile has no keys.
    if profile or not of_the_machine:
        for provider in _OF_THE_MACHINE:
            session.get_component("credential_provider").remove(provider)
    return session


def _refuse_roles_of_the_machine(session: Any) -> None:
    profiles, name = dict(session.full_config["profiles"]), session.profile or "default"
    while entry := profiles.pop(name, None):
        if entry.get("credential_source", "Environment") != "Environment":
            raise BadInput(f"The AWS profile {name!r} has a credential_source, so {_OPT_IN}.")
        name = entry.get("source_profile")
