"""A store's URL: scheme://bucket/prefix?option=value."""

from collections.abc import Collection
from typing import NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

from histvault.errors import BadInput, suggest


class BucketUrl(NamedTuple):
    """The parts of a bucket's URL."""

    scheme: str
    bucket: str
    # Empty, or ending in a slash.
    prefix: str
    options: dict[str, str]

    @classmethod
    def parse(cls, url: str, known_options: Collection[str]) -> Self:
        parts = urlsplit(url)
        if not parts.netloc or "@" in parts.netloc or ":" in parts.netloc:
            raise BadInput(
                f"A store's URL is {parts.scheme}://bucket/prefix, with no host or credentials. "
                "Name a server by adding ?endpoint=http://host:port."
            )
        options = dict(parse_qsl(parts.query))
        for option in options.keys() - set(known_options):
            hint = suggest(option, known_options)
            raise BadInput(f"Unknown option {option!r} in a store's URL.{hint}")
        prefix = "".join(f"{part}/" for part in parts.path.split("/") if part)
        return cls(parts.scheme, parts.netloc, prefix, options)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}".rstrip("/")
