"""A store in an S3-compatible bucket."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import minio
import urllib3
from minio.credentials.credentials import Credentials
from minio.credentials.providers import Provider
from minio.error import MinioException, S3Error

from histvault.errors import BadInput, BriefOutage, InColdStorage, Outage, Refusal, ServiceError
from histvault.storage.aws import AwsCredentials
from histvault.storage.layout import MARKER
from histvault.storage.stores.base import (
    BucketRules,
    Listed,
    NameTaken,
    Store,
    Version,
)
from histvault.storage.stores.bucket_url import BucketUrl
from histvault.storage.stores.s3_rules import read_bucket_rules

_ENCRYPTIONS = ("aws:kms", "aws:kms:dsse", "AES256")
# These have the status of a bad request, and yet the same request can succeed later.
_PASSING = (
    *("RequestTimeout", "IncompleteBody", "BadDigest", "ExpiredToken", "TokenRefreshRequired"),
    *("OperationAborted", "ConditionalRequestConflict"),
)


class S3Store(Store):
    """A store in an S3-compatible bucket."""

    provider = "s3"
    # minio raises ValueError when the reply is not S3's.
    failures = (OSError, MinioException, urllib3.exceptions.HTTPError, ValueError)

    def __init__(self, location: str, *, cloud_credentials: bool) -> None:
        url = BucketUrl.parse(location, ("endpoint", "region", "profile", "kms_key", "sse"))
        self._headers = _put_headers(url.options)
        self._bucket, self._prefix = url.bucket, url.prefix
        env = os.environ
        address = url.options.get("endpoint") or env.get("AWS_ENDPOINT_URL_S3")
        address = address or env.get("AWS_ENDPOINT_URL") or "https://s3.amazonaws.com"
        endpoint = urlsplit(address.strip())
        if endpoint.scheme not in ("http", "https") or "@" in endpoint.netloc:
            raise BadInput("The S3 endpoint must be a URL such as http://host:9000.")
        super().__init__(f"{url} at {endpoint.netloc}")
        region = url.options.get("region") or env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
        profile = url.options.get("profile")
        self._client = minio.Minio(
            endpoint=endpoint.netloc,
            secure=endpoint.scheme == "https",
            region=region,
            credentials=_Provider(
                AwsCredentials(profile, region, of_the_machine=cloud_credentials)
            ),
            http_client=urllib3.PoolManager(
                maxsize=32,
                retries=False,
                timeout=urllib3.Timeout(connect=10, read=120),
                ca_certs=env.get("AWS_CA_BUNDLE"),
            ),
        )

    def _kind_of(self, error: Exception) -> type[ServiceError]:
        # A pooled connection may have been closed by the server.
        if isinstance(error, urllib3.exceptions.ProtocolError):
            return BriefOutage
        if isinstance(error, S3Error):
            if error.code == "InvalidObjectState":
                return InColdStorage
            status = 503 if error.code in _PASSING else error.response.status
        else:
            # A proxy's answer, or one without a body.
            status = getattr(error, "status_code", 0) or getattr(error, "_code", 0)
        if status in (408, 429, 500, 502, 503, 504):
            return BriefOutage
        return Refusal if status in (401, 403, 501) or isinstance(error, S3Error) else Outage

    def _cause(self, error: Exception) -> object:
        if not isinstance(error, S3Error):
            return error
        asked_for_region = _is_denial(error) and (error.response.url or "").endswith("location=")
        hint = " Allow s3:GetBucketLocation, or add ?region= to the store's URL."
        return f"{error.code}: {error.message}{hint * asked_for_region}"

    def _create(self) -> None:
        # A policy that is scoped to a prefix denies the question, and implies the bucket.
        exists = True
        with _unless_denied():
            exists = self._client.bucket_exists(self._bucket)
        if not exists:
            with suppress(FileExistsError), _translated(self._bucket):
                self._client.make_bucket(self._bucket)

    def _put(self, name: str, data: bytes, **headers: str) -> None:
        # `put_object` would upload in parts, and send If-None-Match as metadata.
        self._client._put_object(
            self._bucket, self._prefix + name, data, {**self._headers, **headers}
        )

    def _put_new(self, name: str, data: bytes) -> None:
        with _translated(name):
            self._put(name, data, **{"If-None-Match": "*"})

    def _bucket_rules(self) -> BucketRules:
        def configuration(name: str) -> bytes:
            try:
                return self._client._execute("GET", self._bucket, query_params={name: ""}).data
            except S3Error as error:
                if error.response.status != 404 or error.code == "NoSuchBucket":
                    raise
                return b"<None/>"

        return read_bucket_rules(configuration, self._prefix)

    def _clock(self) -> datetime | None:
        query: Any = {"list-type": "2", "prefix": self._prefix + MARKER}
        try:
            reply = self._client._execute("GET", self._bucket, query_params=query)
        except S3Error as error:
            reply = error.response
        return parsedate_to_datetime(reply.headers["Date"]) if "Date" in reply.headers else None

    def _fingerprint(self) -> str:
        # A listing gives the time in milliseconds, where a HEAD request gives seconds.
        listed = self._client.list_objects(self._bucket, self._prefix + MARKER)
        return f"{self._bucket}/{self._prefix} {[str(each.last_modified) for each in listed]}"

    def _old_versions(self, prefix: str) -> Sequence[Version]:
        with suppress(S3Error):
            if not self._client.get_bucket_versioning(self._bucket).status:
                return ()
        listed = list(
            self._client.list_objects(
                self._bucket, self._prefix + prefix, recursive=True, include_version=True
            )
        )
        stored = [each for each in listed if not each.is_delete_marker]
        current = {each.object_name for each in stored if each.is_latest == "true"}
        return [
            Version((each.object_name or "").removeprefix(self._prefix), each.version_id or "null")
            for each in stored
            if each.object_name not in current
        ]

    def _delete_version(self, version: Version) -> None:
        self._client.remove_object(self._bucket, self._prefix + version.name, version.id)

    def _purge(self, name: str) -> None:
        key = self._prefix + name
        for each in list(self._client.list_objects(self._bucket, key, include_version=True)):
            if each.object_name == key:
                self._delete_version(Version(name, each.version_id or "null"))

    def _get_version(self, version: Version) -> bytes:
        return self._get(version.name, 0, None, version.id)

    def _get(self, name: str, start: int, length: int | None, version: str | None = None) -> bytes:
        try:
            return self._read(name, start, length, version)
        except S3Error as error:
            if version or not _is_denial(error):
                raise
        # To whoever may not list the whole bucket, S3 can answer 403 for an object that is missing.
        with _unless_denied():
            if name not in (each.name for each in islice(self._list(name), 1)):
                raise FileNotFoundError(name)
        return self._read(name, start, length, version)

    def _read(self, name: str, start: int, length: int | None, version: str | None) -> bytes:
        with suppress(EOFError), _translated(name):
            reply = self._client.get_object(
                self._bucket, self._prefix + name, start, length or 0, version_id=version
            )
            try:
                return reply.read()
            finally:
                reply.release_conn()
        return b""

    def _list(self, prefix: str) -> Iterator[Listed]:
        with _translated("its bucket"):
            for each in self._client.list_objects(
                self._bucket, self._prefix + prefix, recursive=True
            ):
                yield Listed((each.object_name or "").removeprefix(self._prefix), each.size or 0)

    def _delete(self, name: str) -> None:
        self._client.remove_object(self._bucket, self._prefix + name)


def _is_denial(error: S3Error) -> bool:
    return error.code == "AccessDenied"


@contextmanager
def _unless_denied() -> Iterator[None]:
    try:
        yield
    except S3Error as error:
        if not _is_denial(error):
            raise


@contextmanager
def _translated(name: str) -> Iterator[None]:
    try:
        yield
    except S3Error as error:
        match error.code:
            case "NoSuchKey" | "NoSuchBucket":
                raise FileNotFoundError(name) from None
            case "BucketAlreadyOwnedByYou":
                raise FileExistsError(name) from None
            case "PreconditionFailed":
                raise NameTaken from None
            case "InvalidRange":
                raise EOFError(name) from None
        raise


class _Provider(Provider):
    def __init__(self, source: AwsCredentials) -> None:
        self._source = source
        self._fixed = source.fixed and Credentials(*source.fixed)

    def retrieve(self) -> Credentials:
        return self._fixed or Credentials(*self._source.keys())


def _put_headers(options: Mapping[str, str]) -> dict[str, str]:
    """A bucket's policy may refuse every put that does not name its encryption."""
    headers, key = {"Content-Type": "application/octet-stream"}, options.get("kms_key", "")
    if kind := options.get("sse", "aws:kms" if key else ""):
        if kind not in _ENCRYPTIONS or (key and kind == "AES256"):
            raise BadInput("A store's sse is aws:kms, aws:kms:dsse or, with no kms_key, AES256.")
        headers["x-amz-server-side-encryption"] = kind
    if key:
        if not (key.isascii() and key.isprintable()):
            raise BadInput("A store's kms_key is the id, the alias or the ARN of a key.")
        headers["x-amz-server-side-encryption-aws-kms-key-id"] = key
    return headers
