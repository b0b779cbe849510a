"""The errors that histvault explains to its user instead of showing a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class HistvaultError(Exception):
    """An error whose message names the cause and, where there is one, the remedy."""


class BadInput(HistvaultError):
    """A setting, argument or message that cannot be used as it is."""


class NotFound(HistvaultError):
    """A run or object that the archive does not have."""


class Unauthenticated(HistvaultError):
    """A request that shows no valid credential."""


class Forbidden(HistvaultError):
    """A request for something that its caller may not do."""


class Damaged(HistvaultError):
    """Stored bytes that are not what was written."""


class CatalogLost(HistvaultError):
    """A catalog that is missing, or was replaced while in use."""


class CatalogIncomplete(HistvaultError):
    """A catalog that is being rebuilt, and so cannot give whole answers yet."""


class NamespaceError(HistvaultError):
    """A namespace that is missing, inactive or forbidden. Others may be fine."""


class ForeignNamespace(NamespaceError):
    """A namespace that is not the one which the archive holds under its name."""


class NewerFormat(HistvaultError):
    """Something that a newer histvault stored, and that this one does not fully understand."""


class ServiceError(HistvaultError):
    """A request that a service did not carry out. This is never the fault of a run."""

    def __init__(self, service: str, cause: object) -> None:
        super().__init__(f"{service}: {str(cause) or type(cause).__name__}")
        self.service = service


class Outage(ServiceError):
    """A service that cannot be used right now, and may come back by itself."""

    # How long even a caller with no retry budget should wait for this kind of outage.
    min_retry_seconds: float = 0


class BriefOutage(Outage):
    """An outage of a kind that usually ends in a moment, so that every caller tries again."""

    min_retry_seconds = 10


class Refusal(ServiceError):
    """A request that is denied or misconfigured, and will fail until someone changes that."""


class InColdStorage(Refusal):
    """An object that cannot be read until it is restored. Others in its store can."""


def suggest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that names the choice nearest to a mistyped word, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the import of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BadInput(
            f"This needs the package {error.name!r}. Install histvault with its extra "
            f"'{extra}' or 'all', as in: pip install '.[{extra}]'"
        ) from error
