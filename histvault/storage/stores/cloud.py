"""A store in Azure Blob Storage or Google Cloud Storage."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from obstore.exceptions import (
    AlreadyExistsError,
    BaseError,
    NotSupportedError,
    PermissionDeniedError,
    PreconditionError,
    UnauthenticatedError,
)
from obstore.store import AzureStore, GCSStore

from histvault.errors import BadInput, BriefOutage, InColdStorage, Outage, Refusal, ServiceError
from histvault.storage.layout import MARKER
from histvault.storage.stores.base import Listed, NameTaken, Store
from histvault.storage.stores.bucket_url import BucketUrl

_AZURE_CREDENTIALS = (
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_ACCESS_KEY",
    "AZURE_STORAGE_SAS_KEY",
    "AZURE_STORAGE_TOKEN",
    "AZURE_CLIENT_SECRET",
    "AZURE_FEDERATED_TOKEN_FILE",
)
_GCS_CREDENTIALS = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_APPLICATION_CREDENTIALS",
)
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"


class CloudStore(Store):
    """A store in Azure Blob Storage or Google Cloud Storage."""

    failures = (OSError, BaseError)

    def __init__(self, location: str, *, cloud_credentials: bool) -> None:
        is_azure = location.lower().startswith("az://")
        url = BucketUrl.parse(location, ("account", "endpoint") if is_azure else ())
        super().__init__(str(url))
        self.provider = "azure" if is_azure else "gcs"
        variables = _AZURE_CREDENTIALS if is_azure else _GCS_CREDENTIALS
        has_login = not is_azure and Path(_GCLOUD_LOGIN).expanduser().exists()
        if not (cloud_credentials or has_login or any(map(os.environ.get, variables))):
            raise BadInput(
                f"No credentials were found for {url}. Set one of {', '.join(variables)}, or "
                "HISTVAULT_CLOUD_CREDENTIALS=true to use the machine's identity."
            )
        options: dict[str, Any] = {
            "prefix": url.prefix or None,
            "retry_config": {"max_retries": 0},
            "client_options": {"timeout": "120s"},
        }
        if account := url.options.get("account"):
            options["account_name"] = account
        if endpoint := url.options.get("endpoint"):
            options["endpoint"] = endpoint
            options["client_options"]["allow_http"] = endpoint.startswith("http://")
        try:
            self._client = (AzureStore if is_azure else GCSStore)(url.bucket, **options)
        except BaseError as error:
            raise BadInput(f"Cannot use the store {url}: {str(error).splitlines()[0]}") from None

    def _kind_of(self, error: Exception) -> type[ServiceError]:
        if "BlobArchived" in str(error):
            return InColdStorage
        # A write finds nothing only when its container is missing.
        refusals = PermissionDeniedError, UnauthenticatedError, NotSupportedError, FileNotFoundError
        if isinstance(error, refusals):
            return Refusal
        return BriefOutage if re.search("status code: (429|50[0234])", str(error)) else Outage

    def _create(self) -> None:
        """obstore cannot make a container, so a missing one shows at the first put."""

    def _put(self, name: str, data: bytes) -> None:
        self._client.put(name, data, use_multipart=False)

    def _put_new(self, name: str, data: bytes) -> None:
        try:
            self._client.put(name, data, mode="create", use_multipart=False)
        except (AlreadyExistsError, PreconditionError):
            raise NameTaken from None

    def _fingerprint(self) -> str:
        return f"{self.location} {self._client.head(MARKER)['last_modified']}"

    def _get(self, name: str, start: int, length: int | None) -> bytes:
        options: Any = {"range": (start, start + length)} if length else {}
        if start and not length:
            options = {"range": {"offset": start}}
        try:
            return bytes(self._client.get(name, options=options).bytes())
        except BaseError:
            # A range that starts past the end is an error here.
            if start and start >= self._client.head(name)["size"]:
                return b""
            raise

    def _list(self, prefix: str) -> Iterator[Listed]:
        # obstore lists whole path segments only.
        pages = self._client.list(prefix.rpartition("/")[0] or None, chunk_size=1000)
        listed = (Listed(each["path"], each["size"]) for page in pages for each in page)
        return (each for each in listed if each.name.startswith(prefix))

    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._client.delete(name)
