"""A run log's table in the team's own database."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from more_itertools import chunked
from sqlalchemy.schema import CreateTable

from histvault.enrich import failures
from histvault.enrich.activities import activities_of
from histvault.enrich.events import Events
from histvault.errors import BadInput, Outage
from histvault.model.record import Record
from histvault.model.times import now
from histvault.settings import RunLogSettings
from histvault.temporal.wire import to_datetime

_DIGESTS_AT_ONCE = 1000
_TEXTS = """namespace workflow_id run_id workflow_type parent_workflow_id activity_id activity_type
    status failure"""


class RunLogTable:
    """A run log's table in its database. Its methods block."""

    def __init__(self, settings: RunLogSettings) -> None:
        self._name = f"The database of the run log {settings.name!r}"
        self.table = sa.Table(
            settings.table,
            sa.MetaData(),
            sa.Column("run_digest", sa.String(64), primary_key=True),
            # 0 for the workflow's own row.
            sa.Column("scheduled_event_id", sa.BigInteger, primary_key=True, autoincrement=False),
            *(sa.Column(name, sa.Text) for name in _TEXTS.split()),
            *(
                sa.Column(name, sa.DateTime(timezone=True))
                for name in ("start_time", "close_time", "written_at")
            ),
            *(sa.Column(name, sa.BigInteger) for name in ("duration_ms", "attempt")),
            sa.Column("is_final", sa.Boolean, nullable=False),
            schema=settings.schema or None,
        )
        try:
            url = sa.make_url(settings.url)
            if url.drivername in ("postgres", "postgresql"):
                url = url.set(drivername="postgresql+psycopg")
                url = url.update_query_dict({"connect_timeout": "10", **url.query})
            self._engine = sa.create_engine(url, pool_pre_ping=True, hide_parameters=True)
        except ImportError as error:
            raise BadInput(f"{self._name} needs the driver {error.name}. Install it.") from None
        except (sa.exc.SQLAlchemyError, ValueError):
            # The error's own text could quote the password.
            raise BadInput(
                f"{self._name} needs a URL such as postgresql://user:password@host/name or "
                "sqlite:///file, with any @, / or # in the password percent-encoded."
            ) from None

    def ddl(self) -> str:
        return f"{str(CreateTable(self.table).compile(self._engine)).strip()};"

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as database:
                yield database
        except sa.exc.SQLAlchemyError as error:
            raise Outage(
                self._name, str(getattr(error, "orig", error)).partition("\n")[0]
            ) from None

    def create(self) -> None:
        with self._transaction() as database:
            self.table.create(database, checkfirst=True)

    def has_end_rows(self) -> bool:
        with self._transaction() as database:
            return bool(database.scalar(sa.select(sa.exists().where(self.table.c.is_final))))

    def delete(self, digests: Sequence[str]) -> None:
        with self._transaction() as database:
            if database.dialect.name == "sqlite":
                database.exec_driver_sql("PRAGMA secure_delete=ON")
            for some in chunked(digests, _DIGESTS_AT_ONCE):
                database.execute(self.table.delete().where(self.table.c.run_digest.in_(some)))

    def replace(self, rows: Sequence[dict[str, Any]]) -> None:
        """Replaces all the rows of these runs. Only final rows replace final ones."""
        columns = self.table.c
        with self._transaction() as database:
            if open_runs := {row["run_digest"] for row in rows if not row["is_final"]}:
                ended = sa.select(columns.run_digest).where(
                    columns.run_digest.in_(open_runs), columns.is_final
                )
                too_late = set(database.scalars(ended))
                rows = [row for row in rows if row["run_digest"] not in too_late]
            if rows:
                digests = {row["run_digest"] for row in rows}
                # Never a final row for an open one, even if it arrived since the query above.
                replaceable = sa.not_(columns.is_final) if open_runs else sa.true()
                database.execute(
                    self.table.delete().where(columns.run_digest.in_(digests), replaceable)
                )
                database.execute(self.table.insert(), rows)


def rows_of(
    record: Record, events: Events | None, *, is_final: bool, with_messages: bool
) -> list[dict[str, Any]]:
    """The workflow's row, and with `events` one for each of its activities."""
    own = {
        "run_digest": record.key.digest,
        "scheduled_event_id": 0,
        **record.key._asdict(),
        "workflow_type": record.workflow_type,
        "parent_workflow_id": record.parent_workflow_id,
        "activity_id": None,
        "activity_type": None,
        "status": str(record.status or "RUNNING"),
        "failure": record.root_cause or record.archival.failure_reason,
        "start_time": record.start_time,
        "close_time": record.close_time if record.status else None,
        "duration_ms": record.duration_ms,
        "attempt": record.attempt,
        "written_at": now(),
        "is_final": is_final,
    }
    rows = [own]
    for activity in activities_of(events) if events else ():
        root = failures.causes_of(activity.failure)[-1:]
        is_running = activity.closed is None and not record.status
        rows.append(
            own
            | {
                "scheduled_event_id": activity.scheduled.event_id,
                "activity_id": activity.id,
                "activity_type": activity.type,
                "status": "RUNNING" if is_running else activity.status,
                "failure": next(
                    (
                        (with_messages and failures.message_of(f)[:1000]) or failures.type_of(f)
                        for f in root
                    ),
                    None,
                ),
                "start_time": to_datetime(activity.scheduled.event_time),
                "close_time": None
                if activity.closed is None
                else to_datetime(activity.closed.event_time),
                "duration_ms": activity.summary().duration_ms,
                "attempt": activity.attempt,
            }
        )
    # PostgreSQL cannot hold a NUL in text.
    return [
        {k: v.replace("\0", "\ufffd") if isinstance(v, str) else v for k, v in row.items()}
        for row in rows
    ]
