"""Which run an imported history is: by its events, its file, or what the user says."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from histvault.enrich.events import Events
from histvault.enrich.summary import own_run_id
from histvault.errors import BadInput
from histvault.importing.files import Found, ids_in, load_json
from histvault.model.runs import MAX_ID_CHARACTERS, RunKey, canonical_run_id


@dataclass(frozen=True)
class Naming:
    """The user's ids for imported runs, and the rule by which each run gets its key."""

    namespace: str | None = None
    workflow_id: str | None = None
    run_id: str | None = None
    _listed_runs: dict[str, RunKey] = field(default_factory=dict)

    def read_visibility_file(self, data: bytes) -> None:
        """Native archival's filestore names a run's namespace only in these."""
        if isinstance(listed := load_json(data), dict):
            key = ids_in(listed)
            self._listed_runs[key.run_id] = key

    def key_of(
        self, found: Found, events: Events | None, path: str, warn: Callable[[str], None]
    ) -> RunKey:
        if not (events and events.has_start):
            raise BadInput("it does not begin with a WorkflowExecutionStarted event")
        started = events.all[0].workflow_execution_started_event_attributes
        if not (run_id := self.run_id or found.run_id or own_run_id(events)):
            raise BadInput("it holds no run id. Give one with --run-id")
        run_id = canonical_run_id(run_id)
        listed = self._listed_runs.get(run_id, RunKey("", "", ""))
        workflow_id = started.workflow_id or found.workflow_id or listed.workflow_id
        if workflow_id and self.workflow_id not in (None, workflow_id):
            raise BadInput(f"its workflow id is {workflow_id!r}, not {self.workflow_id!r}")
        if not workflow_id:
            stem = re.sub(r"(?i)(\.jsonl?|\.pb|\.bin)?(\.gz)?$", "", PurePosixPath(path).name)
            workflow_id = self.workflow_id or stem
            warn(f"{path}: it holds no workflow id, so it is archived as {workflow_id!r}.")
        namespace = found.namespace or listed.namespace or self.namespace
        if not namespace and path.endswith(".history"):
            raise BadInput(
                "it names no namespace. Import its .visibility files with it, or give -n"
            )
        if max(len(workflow_id), len(namespace or "")) > MAX_ID_CHARACTERS:
            raise BadInput(f"an id in it is over the limit of {MAX_ID_CHARACTERS} characters")
        return RunKey(namespace or "default", workflow_id, run_id)
