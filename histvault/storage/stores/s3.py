"""A store in an S3-compatible bucket."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import minio
import urllib3
from minio.credentials import providers as credentials
from minio.error import MinioException, S3Error

from histvault.errors import BadInput, InColdStorage, Refusal, ServiceError
from histvault.storage.layout import MARKER
from histvault.storage.stores.base import Listed, NameTaken, Store, Version
from histvault.storage.stores.bucket_url import BucketUrl

_MIN_PART_BYTES = 5 * 1024 * 1024
# These have the status of a bad request, and yet the same request can succeed later.
_PASSING = (
    *("RequestTimeout", "IncompleteBody", "BadDigest", "ExpiredToken", "TokenRefreshRequired"),
    *("OperationAborted", "ConditionalRequestConflict"),
)


class S3Store(Store):
    """A store in an S3-compatible bucket."""

    provider = "s3"
    # minio raises ValueError when it finds no credentials, or the reply is not S3's.
    failures = (OSError, MinioException, urllib3.exceptions.HTTPError, ValueError)

    def __init__(self, location: str, *, cloud_credentials: bool) -> None:
        url = BucketUrl.parse(location, ("endpoint", "region", "profile"))
        self._bucket, self._prefix = url.bucket, url.prefix
        env = os.environ
        address = url.options.get("endpoint") or env.get("AWS_ENDPOINT_URL_S3")
        address = address or env.get("AWS_ENDPOINT_URL") or "https://s3.amazonaws.com"
        endpoint = urlsplit(address.strip())
        if endpoint.scheme not in ("http", "https") or "@" in endpoint.netloc:
            raise BadInput("The S3 endpoint must be a URL such as http://host:9000.")
        super().__init__(f"{url} at {endpoint.netloc}")
        region = url.options.get("region") or env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
        self._client = minio.Minio(
            endpoint=endpoint.netloc,
            secure=endpoint.scheme == "https",
            region=region,
            credentials=_credentials(url.options.get("profile"), cloud_credentials),
            http_client=urllib3.PoolManager(
                maxsize=32,
                retries=False,
                timeout=urllib3.Timeout(connect=10, read=120),
                ca_certs=env.get("AWS_CA_BUNDLE"),
            ),
        )

    def _refusal(self, error: Exception) -> type[ServiceError] | None:
        if not isinstance(error, S3Error) or error.code in _PASSING:
            return None
        if error.code == "InvalidObjectState":
            return InColdStorage
        status = error.response.status
        return Refusal if status == 501 or (status < 500 and status not in (408, 429)) else None

    def _cause(self, error: Exception) -> object:
        return f"{error.code}: {error.message}" if isinstance(error, S3Error) else error

    def _create(self) -> None:
        if not self._client.bucket_exists(self._bucket):
            with suppress(FileExistsError), _translated(self._bucket):
                self._client.make_bucket(self._bucket)

    def _put(self, name: str, data: bytes) -> None:
        # One part, so that a pack costs one request and leaves no parts behind.
        part_size = max(len(data), _MIN_PART_BYTES)
        self._client.put_object(
            self._bucket, self._prefix + name, io.BytesIO(data), len(data), part_size=part_size
        )

    def _put_new(self, name: str, data: bytes) -> None:
        with _translated(name):
            # `put_object` would send this header as metadata, and overwrite.
            self._client._put_object(
                self._bucket, self._prefix + name, data, {"If-None-Match": "*"}
            )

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

    def _get_version(self, version: Version) -> bytes:
        return self._get(version.name, 0, None, version.id)

    def _get(self, name: str, start: int, length: int | None, version: str | None = None) -> bytes:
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


def _credentials(profile: str | None, cloud_credentials: bool) -> credentials.Provider:
    from_file = credentials.AWSConfigProvider(profile=profile)
    providers: list[credentials.Provider] = (
        [from_file] if profile else [credentials.EnvAWSProvider(), from_file]
    )
    if cloud_credentials:
        return credentials.ChainedProvider([*providers, credentials.IamAwsProvider()])
    chain = credentials.ChainedProvider(providers)
    try:
        chain.retrieve()
    except ValueError:
        raise BadInput(
            "No S3 credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, name a "
            "profile, or set HISTVAULT_CLOUD_CREDENTIALS=true to use the machine's role."
        ) from None
    return chain
