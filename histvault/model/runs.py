"""The words that every part of histvault shares."""

import hashlib
import re
import uuid
from datetime import timedelta
from enum import StrEnum
from typing import Literal, NamedTuple, get_args

import msgspec

from histvault.errors import BadInput, suggest

AttributeType = Literal["Keyword", "Text", "Int", "Double", "Bool", "Datetime", "KeywordList"]
ATTRIBUTE_TYPES: tuple[AttributeType, ...] = get_args(AttributeType)
MAX_ID_CHARACTERS = 4000


class Json(msgspec.Struct, rename="camel", omit_defaults=True):
    """A value that is stored and shown as camelCase JSON, without its empty fields."""


class FrozenJson(msgspec.Struct, rename="camel", omit_defaults=True, frozen=True):
    """A value like Json that is made whole and never changed."""


class RunKey(NamedTuple):
    """The three ids that name a run."""

    namespace: str
    workflow_id: str
    run_id: str

    @property
    def digest(self) -> str:
        a, b, c = map(str.encode, self)
        encoded = b"%d:%b%d:%b%d:%b" % (len(a), a, len(b), b, len(c), c)
        return hashlib.sha256(encoded).hexdigest()

    def __str__(self) -> str:
        return f"run {self.run_id} of {self.workflow_id!r} in namespace {self.namespace!r}"


def canonical_run_id(text: str) -> str:
    """Temporal accepts several spellings of one UUID, which must not become several runs."""
    try:
        return str(uuid.UUID(text.strip()))
    except ValueError:
        raise BadInput(f"The run id {text[:100]!r} is not a UUID.") from None


class Status(StrEnum):
    """How a run closed."""

    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELED = "CANCELED"
    TERMINATED = "TERMINATED"
    CONTINUED_AS_NEW = "CONTINUED_AS_NEW"
    TIMED_OUT = "TIMED_OUT"

    @classmethod
    def parse(cls, text: str) -> "Status":
        """Takes every spelling that Temporal's own tools use."""
        letters = re.sub(r"[\s_-]", "", text).upper().removeprefix("WORKFLOWEXECUTIONSTATUS")
        for status in cls:
            if status.replace("_", "") == letters.replace("CANCELLED", "CANCELED"):
                return status
        names = [status.temporal_name for status in cls]
        hint = suggest(text, names) or f" Use one of {', '.join(names)}."
        raise BadInput(f"{text!r} is not the status of a closed run.{hint}")

    @property
    def temporal_name(self) -> str:
        return self.title().replace("_", "")


class DeclaredAttribute(msgspec.Struct, frozen=True):
    """What a namespace says about a search attribute whose payload does not say it."""

    name: str
    type: AttributeType


class Namespace(msgspec.Struct, frozen=True):
    """A namespace, as Temporal describes it."""

    name: str
    id: str = ""
    retention: timedelta | None = None
    server_version: str = ""
    # By the name in the history, which is a column's name where the server did not translate it.
    attributes: dict[str, DeclaredAttribute] = {}
    # Empty where the server will not say.
    cluster_id: str = ""
    # Temporal's name for it, if it is archived under another.
    temporal_name: str = ""
