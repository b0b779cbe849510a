"""Planning one erasure in full: what the archive holds, and what has yet to reach it."""

from dataclasses import dataclass, field

from histvault.errors import HistvaultError, NamespaceError, NotFound, ServiceError, suggest
from histvault.filters import fields
from histvault.filters.tree import all_of
from histvault.model.record import State
from histvault.model.runs import RunKey, canonical_run_id
from histvault.model.times import EPOCH, parse_time_or_age
from histvault.producers.erasure_check import ErasureCheck
from histvault.producers.listing import END_OF_TIME
from histvault.retrieval.bulk import records_of
from histvault.retrieval.erasure_plan import Selection, complete, select_runs
from histvault.retrieval.receipt import left_behind, some_of
from histvault.retrieval.searching import Search
from histvault.storage.repository import Repository
from histvault.storage.upkeep.erasure import require_deletable
from histvault.temporal.client import Temporal
from histvault.temporal.connection import Connection


@dataclass
class ErasureRequest:
    """What an operator has asked to erase, and then what planning has found."""

    search: Search
    workflow_id: str | None = None
    run_id: str | None = None
    with_family: bool = False
    # Whether the operator chose the namespaces, or a default did.
    is_scope_deliberate: bool = True
    # These very runs, in place of the search.
    listed: list[RunKey] | None = None
    selection: Selection = field(default_factory=Selection)
    notes: list[str] = field(default_factory=list)
    _unchecked: list[str] = field(default_factory=list)

    async def plan(self, repo: Repository, connection: Connection) -> None:
        if self.listed:
            await self._select_listed(repo, self.listed)
        else:
            self.selection = await select_runs(repo, self.search)
        selection = self.selection
        await self._ask_temporal(repo, connection)
        if not (selection.plan.runs or self.listed):
            await self._explain_no_match(repo)
        await complete(repo, selection, with_family=self.with_family)
        self.notes += [
            f"The rules would keep {runs:,} of these runs until {keep} after their close."
            for keep, runs in selection.still_to_be_kept.items()
        ]
        self.notes += (
            [f"Runs match in other namespaces too, and stay: {self._elsewhere()}."]
            if selection.elsewhere
            else []
        )
        self.notes += left_behind(selection)

    async def _select_listed(self, repo: Repository, keys: list[RunKey]) -> None:
        """One that is erased already is fine, so that an interrupted erasure can be repeated."""
        await require_deletable(repo)
        records = await records_of(repo, keys)
        if unknown := [key for key in keys if key not in records]:
            raise NotFound(
                f"Nothing was erased: the archive has no record of {len(unknown):,} of the listed "
                f"runs: {some_of(unknown)}."
            )
        self.selection.needs_a_record = True
        for record in records.values():
            if record.state is not State.ERASED:
                self.selection.add(repo, record)

    @property
    def shortfalls(self) -> list[str]:
        """Why runs that were meant may remain."""
        held, unjudged = self.selection.plan.held, sorted(self.selection.unjudged)
        by_hold: dict[str, list[RunKey]] = {}
        for key, names in held.items():
            for name in names:
                by_hold.setdefault(name, []).append(key)
        return [
            *(
                f"The hold {name!r} keeps {len(keys):,} of the runs: {some_of(keys)}."
                for name, keys in by_hold.items()
            ),
            *[
                f"{len(unjudged):,} more may match, and could not be judged: {some_of(unjudged)}. "
                "Archive them with `histvault archive -w` and erase again, or erase them by id."
            ]
            * bool(unjudged),
            *self._unchecked,
        ]

    async def _ask_temporal(self, repo: Repository, connection: Connection) -> None:
        within = self.search.namespaces
        live = [name for name in repo.summary.live_namespaces if within is None or name in within]
        lost = [
            key for key in self.selection.lost if not repo.summary.namespace(key.namespace).retired
        ]
        is_settled = self.selection.needs_a_record or (self.run_id and self.selection.plan.runs)
        if not (lost or (live and not is_settled)):
            return
        try:
            async with Temporal(connection, repo.settings) as temporal:
                check = ErasureCheck(repo, temporal, self.selection)
                # Erasing the record of a run that Temporal still has would bar that run for good.
                if alive := await check.still_there(lost):
                    raise HistvaultError(
                        f"Nothing was erased: the {alive} is recorded as lost, but Temporal still "
                        "has it. Run `histvault retry` to archive it."
                    )
                lost = []
                for namespace in () if is_settled else live:
                    try:
                        await self._ask_about(check, namespace)
                    except NamespaceError as error:
                        self._could_not_check(error)
        except (ServiceError, NamespaceError) as error:
            if lost:
                raise HistvaultError(
                    "Nothing was erased: Temporal must confirm that the lost runs among these "
                    f"are gone. {error}"
                ) from None
            self._could_not_check(error)

    async def _ask_about(self, check: ErasureCheck, namespace: str) -> None:
        search, conditions = self.search, [self.search.query]
        if self.workflow_id:
            if await check.is_open(namespace, self.workflow_id):
                self.notes.append(
                    f"A run of {self.workflow_id!r} is still open in namespace {namespace!r}, and "
                    "will be archived when it closes."
                )
            quoted = self.workflow_id.replace("\\", "\\\\").replace("'", "\\'")
            conditions.append(f"WorkflowId = '{quoted}'")
        query = " AND ".join(f"({each})" for each in conditions if each.strip())
        start = parse_time_or_age(search.since) if search.since else EPOCH
        end = parse_time_or_age(search.until) if search.until else END_OF_TIME
        await check.judge(namespace, query, start, end, self._is_wanted)

    def _is_wanted(self, key: RunKey) -> bool:
        return self.workflow_id in (None, key.workflow_id) and (
            not self.run_id or canonical_run_id(self.run_id) == key.run_id
        )

    def _could_not_check(self, error: HistvaultError) -> None:
        # A workflow id promises the runs that the archive has, and a filter all that match it.
        said = self._unchecked if self.search.query.strip() else self.notes
        said.append(
            "Runs that are not archived yet could not be judged, since that needs Temporal. "
            f"{error}"
        )

    def _elsewhere(self) -> str:
        return ", ".join(
            f"{runs:,} in {name!r}" for name, runs in sorted(self.selection.elsewhere.items())
        )

    async def _explain_no_match(self, repo: Repository) -> None:
        """Raises NotFound, unless this may be an erasure that has been done before."""
        namespaces = self.search.namespaces
        if self.workflow_id and self.run_id:
            keys = (
                RunKey(name, self.workflow_id, canonical_run_id(self.run_id))
                for name in namespaces or await _with_records(repo)
            )
            if any(
                each.record.state is State.ERASED
                for each in (await repo.catalog.get([key.digest for key in keys])).values()
            ):
                return
        searched = "No run matches in " + (
            ", ".join(map(repr, namespaces or ())) or "any namespace"
        )
        has_erased = await repo.catalog.count(
            all_of(fields.IS_ERASED, fields.in_namespaces(namespaces))
        )
        if self.selection.elsewhere and not (self.is_scope_deliberate and has_erased):
            raise NotFound(
                f"{searched}, but there are {self._elsewhere()}. Name the namespace with -n, or "
                "add -A."
            )
        if self.workflow_id:
            raise NotFound(
                f"{searched}. If an earlier erasure was interrupted, `histvault compact` finishes "
                "it."
            )
        known = {*repo.summary.namespaces, *await _with_records(repo)}
        for name in (
            name for name in namespaces or () if self.is_scope_deliberate and name not in known
        ):
            raise NotFound(f"The archive has no namespace {name!r}.{suggest(name, known)}")


async def _with_records(repo: Repository) -> list[str]:
    return [tally.group[0] for tally in await repo.catalog.tally(all_of(), [fields.NAMESPACE])]
