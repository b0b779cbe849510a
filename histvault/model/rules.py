"""Rules that say whether, when, where and for how long a run is archived."""

import hashlib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cached_property

import msgspec

from histvault.errors import BadInput, suggest
from histvault.model.runs import Status
from histvault.model.times import parse_duration
from histvault.settings import RuleSettings


@dataclass(frozen=True)
class Rule:
    """What happens to the runs that match. By default they are archived at once, for ever."""

    namespaces: tuple[str, ...] = ("*",)
    workflow_types: tuple[str, ...] = ("*",)
    statuses: frozenset[Status] | None = None
    skip: bool = False
    delay: timedelta | None = None
    sla: timedelta | None = None
    keep: timedelta | None = None
    store: str = "default"

    def matches(self, namespace: str, workflow_type: str | None, status: Status | None) -> bool:
        return (
            (self.statuses is None or status in self.statuses)
            and any(fnmatchcase(namespace, pattern) for pattern in self.namespaces)
            and any(fnmatchcase(workflow_type or "", pattern) for pattern in self.workflow_types)
        )

    def covers(self, other: "Rule") -> bool:
        """Whether it plainly matches every run that the other does."""
        patterns = (self.namespaces, other.namespaces), (self.workflow_types, other.workflow_types)
        return (self.statuses or set(Status)) >= (other.statuses or set(Status)) and all(
            "*" in own or set(own) >= set(others) for own, others in patterns
        )


_DEFAULT_RULE = Rule()


class Policy:
    """The rules in their order, of which the first that matches a run decides."""

    def __init__(self, written: Sequence[RuleSettings] = ()) -> None:
        self.written, self.rules = list(written), list[Rule]()
        for number, rule in enumerate(written, 1):
            try:
                self.rules.append(_compile(rule))
                _require_reachable(self.rules)
            except BadInput as error:
                raise BadInput(f"Rule {number}: {error}") from None
        self.digest = hashlib.sha256(msgspec.json.encode(self.written)).hexdigest()[:16]

    @cached_property
    def keeping_id(self) -> str:
        """It changes with any change to the rules that could make another run expire."""
        facts = [
            (
                rule.namespaces,
                rule.workflow_types,
                sorted(rule.statuses or ()),
                rule.keep and rule.keep.total_seconds(),
            )
            for rule in self.rules
        ]
        while facts and facts[-1][-1] is None:
            facts.pop()
        return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16] if facts else ""

    def require_stores(self, names: Collection[str], whose: str = "Rule") -> None:
        for number, rule in enumerate(self.rules, 1):
            if rule.store not in names:
                raise BadInput(
                    f"{whose} {number}: [stores] has no store named {rule.store!r}."
                    f"{suggest(rule.store, names)}"
                )

    def rule_for(self, namespace: str, workflow_type: str | None, status: Status | None) -> Rule:
        for rule in self.rules:
            if rule.matches(namespace, workflow_type, status):
                return rule
        return _DEFAULT_RULE


def _compile(rule: RuleSettings) -> Rule:
    if rule.skip and rule.delay:
        raise BadInput("it cannot both skip a run and delay it.")
    for pattern in _as_tuple(rule.namespace):
        if "," in pattern:
            raise BadInput(
                f"namespace = {pattern!r} is one name. Write several as a list: "
                f"{pattern.replace(' ', '').split(',')}."
            )
    if re.search(r"[\d.]\s*m(?![a-zA-Z])", rule.keep):
        raise BadInput(f"keep = {rule.keep!r} could be minutes or months. Write it in min or d.")
    forever = rule.keep.replace(" ", "").lower() == "forever"
    if not (forever or parse_duration(rule.keep)):
        raise BadInput(
            f'keep = {rule.keep!r} would expire every run at once. Write "forever", or skip = true.'
        )
    return Rule(
        namespaces=_as_tuple(rule.namespace),
        workflow_types=_as_tuple(rule.workflow_type),
        statuses=(
            None
            if rule.status in (None, "*")
            else frozenset(map(Status.parse, _as_tuple(rule.status or [])))
        ),
        skip=rule.skip,
        delay=parse_duration(rule.delay) if rule.delay else None,
        sla=parse_duration(rule.sla) if rule.sla else None,
        keep=None if forever else parse_duration(rule.keep),
        store=rule.store,
    )


def _require_reachable(rules: Sequence[Rule]) -> None:
    """The last must not promise more time to runs that an earlier one takes, and ends sooner."""
    *earlier, last = rules
    for number, rule in enumerate(earlier, 1):
        if rule.covers(last):
            if rule.keep and (last.keep is None or last.keep > rule.keep):
                raise BadInput(
                    f"it never applies, because rule {number} matches all its runs first and "
                    "keeps them for less time. Put it before that."
                )
            return


def _as_tuple(value: str | list[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)
