"""The questions that `histvault report` answers, each as one query over the tables."""

from collections.abc import Collection, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from histvault.errors import BadInput, suggest
from histvault.model.times import MILLISECOND, parse_duration, parse_time_or_age

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from histvault.analytics.answer import Answer
    from histvault.analytics.sql import Tables

MAX_ROWS = 10_000


class Trend(NamedTuple):
    """One of a report's figures, day by day."""

    title: str
    source: str
    series: str
    value: str = "count(*)"
    unit: str = ""


class Report(NamedTuple):
    """A named query over the tables, with its chart."""

    about: str
    sql: str
    trend: Trend


# Reset runs share their first events with their base run, which must count once.
_OWN_ACTIVITIES = "activities WHERE NOT shared_with_base"
_FAILED = "count(*) FILTER (status IN ('FAILED', 'TIMED_OUT'))"
_VARYING = "|".join(
    (
        r"[\w.+-]+@[\w-]+(\.[\w-]+)+",
        # Any word with a digit, and what is joined to it: order-17, 1,200.50, 10.0.0.1:443.
        r"(\w+-)*\w*\d\w*(-\w+|[.,:]\w*\d\w*)*",
        # Random ids that happen to have no digit.
        r"\b[a-f]{8,}\b|\b[a-z]+_[a-z]*[A-Z][a-z]*[A-Z][A-Za-z]*\b",
    )
)
# A timeout or a missing message says little, so those are told apart by where they happened.
_FAILED_RUNS = f"""(SELECT *, regexp_replace(
        CASE WHEN length(workflow_id) < 8 THEN cause_message
            ELSE replace(cause_message, workflow_id, '0') END, '{_VARYING}', '#', 'g') AS cause,
        CASE WHEN cause_message IS NULL OR suffix(cause_type, 'Timeout') THEN origin END AS place
    FROM runs WHERE failure_reason IS NOT NULL AND status != 'CANCELED'
        OR status IN ('FAILED', 'TIMED_OUT', 'TERMINATED'))"""
REPORTS = {
    "workflow-types": Report(
        "The most frequent workflow types",
        f"SELECT workflow_type, count(*) AS runs, {_FAILED} AS failed FROM runs GROUP BY 1 ORDER BY 2 DESC, 1",
        Trend("Runs", "runs", "workflow_type"),
    ),
    "activity-types": Report(
        "The most frequent activity types",
        f"""SELECT activity_type, count(*) AS activities, {_FAILED} AS failed,
            sum(retries)::BIGINT AS retries FROM {_OWN_ACTIVITIES} GROUP BY 1 ORDER BY 2 DESC, 1""",
        Trend("Activities", _OWN_ACTIVITIES, "activity_type"),
    ),
    "task-queues": Report(
        "The most frequent task queues",
        f"""SELECT task_queue, count(*) FILTER (is_run) AS runs, count(*) FILTER (NOT is_run) AS activities
            FROM (SELECT task_queue, true AS is_run FROM runs
                  UNION ALL SELECT task_queue, false FROM {_OWN_ACTIVITIES} AND NOT is_local)
            GROUP BY 1 ORDER BY count(*) DESC, 1""",
        Trend("Runs", "runs", "task_queue"),
    ),
    "durations": Report(
        "Average and percentile duration by workflow type",
        """SELECT workflow_type, average_ms, p[1] AS p50_ms, p[2] AS p95_ms, p[3] AS p99_ms, max_ms, runs
           FROM (SELECT workflow_type, round(avg(duration_ms))::BIGINT AS average_ms,
                     quantile_disc(duration_ms, [0.5, 0.95, 0.99]) AS p, max(duration_ms) AS max_ms,
                     count(*) AS runs FROM runs GROUP BY 1)
           ORDER BY 2 DESC, 1""",
        Trend("95th percentile", "runs", "workflow_type", "quantile_disc(duration_ms, 0.95)", "ms"),
    ),
    "longest-activities": Report(
        "The longest activities, from scheduling to close",
        f"""SELECT activity_type, duration_ms, attempt, namespace, workflow_id, run_id, activity_id
            FROM {_OWN_ACTIVITIES} AND duration_ms IS NOT NULL ORDER BY duration_ms DESC""",
        Trend("Longest", _OWN_ACTIVITIES, "activity_type", "max(duration_ms)", "ms"),
    ),
    "retry-policies": Report(
        "The commonest retry policies of activities; 0 attempts means no limit",
        f"""SELECT initial_interval_ms, maximum_attempts, count(*) AS activities
            FROM {_OWN_ACTIVITIES} AND NOT is_local GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2""",
        Trend(
            "Activities",
            f"{_OWN_ACTIVITIES} AND NOT is_local",
            "concat(initial_interval_ms, ' ms, ', maximum_attempts, ' attempts')",
        ),
    ),
    "last-failures": Report(
        "The failed attempts of each activity type, and its last failure",
        f"""SELECT activity_type, sum(failed_attempts)::BIGINT AS failures, max(coalesce(close_time, scheduled_time)) AS time,
                unnest(arg_max({{failure_type: failure_type, failure_message: failure_message,
                    namespace: namespace, workflow_id: workflow_id, run_id: run_id}},
                    (failure_type IS NOT NULL, coalesce(close_time, scheduled_time))))
            FROM {_OWN_ACTIVITIES} AND failed_attempts > 0 GROUP BY 1 ORDER BY 3 DESC""",
        Trend("Failures", _OWN_ACTIVITIES, "activity_type", "sum(failed_attempts)"),
    ),
    "failures": Report(
        "Runs that failed, timed out or were terminated, by root cause with ids and numbers masked",
        f"""SELECT cause_type, coalesce(cause, '(no message, or an encoded one)') AS cause,
                count(*) AS runs, min(close_time) AS first_seen,
                max(close_time) AS last_seen, list_sort(list(DISTINCT origin)) AS origins,
                list_sort(list(DISTINCT workflow_type)) AS workflow_types,
                list_sort(list_distinct(flatten(list(DISTINCT worker_versions)))) AS worker_versions,
                unnest(arg_max({{example: cause_message, namespace: namespace,
                    workflow_id: workflow_id, run_id: run_id}}, close_time))
            FROM {_FAILED_RUNS} GROUP BY cause_type, cause, place ORDER BY 3 DESC, 5 DESC, 1, 2""",
        Trend("Failed runs", _FAILED_RUNS, "concat_ws(': ', cause_type, left(cause, 60))"),
    ),
    "sdks": Report(
        "SDK names and versions in use",
        """SELECT sdk_name, sdk_version, count(*) AS runs, max(close_time) AS last_seen
           FROM runs WHERE sdk_name IS NOT NULL GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2""",
        Trend("Runs", "runs WHERE sdk_name IS NOT NULL", "concat(sdk_name, ' ', sdk_version)"),
    ),
    "worker-versions": Report(
        "When each worker version was first and last seen, by the close times of its runs",
        """SELECT task_queue, version, count(*) AS runs, min(close_time) AS first_seen,
               max(close_time) AS last_seen
           FROM (SELECT task_queue, unnest(worker_versions) AS version, close_time FROM runs)
           GROUP BY 1, 2 ORDER BY 4 DESC""",
        Trend("Runs", "(SELECT day, unnest(worker_versions) AS version FROM runs)", "version"),
    ),
    "cost": Report(
        "Temporal Cloud actions and their cost: a low estimate, as queries and heartbeats leave no event",
        """SELECT workflow_type, sum(actions)::BIGINT AS actions, count(*) AS runs,
               round(sum(actions) * $price::DOUBLE / 1e6, 6) AS cost FROM runs GROUP BY 1 ORDER BY 2 DESC, 1""",
        Trend("Cost", "runs", "workflow_type", "sum(actions) * $price::DOUBLE / 1e6"),
    ),
    "eviction": Report(
        "Bytes replayed against byte-seconds cached, for three ways to manage a worker's cache",
        """WITH waits AS (
               SELECT workflow_type, history_bytes AS size, history_bytes * (wait_ms / 1000) AS cached,
                   wait_ms >= $min_wait_ms AS is_long, history_bytes > $threshold AS is_large
               FROM events WHERE wait_ms IS NOT NULL AND NOT shared_with_base),
           strategies AS (
               SELECT workflow_type, count(*) FILTER (is_long) AS long_waits,
                   sum(size * is_long::INT)::BIGINT AS always_replayed_bytes,
                   sum(cached * (NOT is_long)::INT)::BIGINT AS always_cached_byte_seconds,
                   0 AS never_replayed_bytes,
                   sum(cached)::BIGINT AS never_cached_byte_seconds,
                   sum(size * (is_long AND is_large)::INT)::BIGINT AS threshold_replayed_bytes,
                   sum(cached * (NOT (is_long AND is_large))::INT)::BIGINT AS threshold_cached_byte_seconds
               FROM waits GROUP BY 1)
           FROM (SELECT workflow_type, count(*) AS runs, avg(history_size_bytes)::BIGINT AS average_history_bytes,
                     max(history_size_bytes) AS max_history_bytes, sum(sticky_tasks)::BIGINT AS sticky_tasks,
                     sum(sticky_misses)::BIGINT AS visible_misses FROM runs GROUP BY 1)
           LEFT JOIN strategies USING (workflow_type) ORDER BY never_cached_byte_seconds DESC, 1""",
        Trend("Visible cache misses", "runs", "workflow_type", "sum(sticky_misses)"),
    ),
    "daily": Report(
        "Runs, failures, duration and cost by day, latest first",
        f"""SELECT day, count(*) AS runs, {_FAILED} AS failed, quantile_disc(duration_ms, 0.95) AS p95_ms,
                sum(actions)::BIGINT AS actions, sum(history_size_bytes)::BIGINT AS history_bytes
            FROM runs GROUP BY 1 ORDER BY 1 DESC""",
        Trend("Runs", "runs", "status"),
    ),
}


class ReportRequest(NamedTuple):
    """A report's name, with the values that its reader chose."""

    name: str
    since: str | None = None
    until: str | None = None
    limit: int = 50
    # For `cost`: the price of a million actions.
    price: float = 50
    # For `eviction`: the history size above which the third strategy evicts, and what a wait is.
    threshold: int = 500_000
    min_wait: str = "10s"
    # Also count Temporal's own workflows, such as those behind schedules.
    system: bool = False

    def statement(self, trend: bool = False) -> tuple[str, dict[str, float]]:
        if self.name not in REPORTS:
            hint = suggest(self.name, REPORTS) or f" There are: {', '.join(REPORTS)}."
            raise BadInput(f"No report is named {self.name!r}.{hint}")
        if not 1 <= self.limit <= MAX_ROWS:
            raise BadInput(f"A report has 1 to {MAX_ROWS:,} rows.")
        if not (0 <= self.price <= 1e9 and 0 <= self.threshold <= 1e15):
            raise BadInput("A price is from 0 to a billion, and a threshold from 0 to a petabyte.")
        sql = REPORTS[self.name].sql
        if trend:
            _, source, series, value, _ = REPORTS[self.name].trend
            sql = f"""FROM (SELECT day, {series} AS series, ({value})::DOUBLE AS value FROM {source} GROUP BY ALL)
                WHERE value IS NOT NULL ORDER BY sum(value) OVER (PARTITION BY series) DESC, series"""
        values = {"price": self.price, "threshold": self.threshold}
        values["min_wait_ms"] = parse_duration(self.min_wait) // MILLISECOND
        return sql, {name: value for name, value in values.items() if f"${name}" in sql}

    def period(self) -> tuple[datetime | None, datetime | None]:
        since, until = (
            parse_time_or_age(each) if each else None for each in (self.since, self.until)
        )
        if since and until and since >= until:
            raise BadInput(
                f"The period is empty: since {self.since} is not before until {self.until}."
            )
        return since, until


async def answer(
    tables: "Tables",
    asked: ReportRequest,
    namespaces: Collection[str] | None,
    *,
    trend: bool = False,
) -> "Answer":
    from histvault.analytics.schemas import SCHEMAS
    from histvault.analytics.sql import Scope, run_statement

    statement, parameters = asked.statement(trend)
    since, until = asked.period()
    limit = MAX_ROWS if trend else asked.limit

    def work(database: "DuckDBPyConnection") -> "Answer":
        found = run_statement(database, f"{statement} LIMIT {limit}", parameters)
        left = system_runs = 0
        if len(found.rows) == limit:
            counting = f"SELECT count(*) FROM ({statement})"
            left = run_statement(database, counting, parameters).rows[0][0] - limit
        if not (asked.system or trend):
            system_runs = run_statement(database, "SELECT count(*) FROM system_runs").rows[0][0]
        notes = tuple(_notes(limit, left, system_runs))
        return found._replace(rows_left=left, since=since, until=until, notes=notes)

    named = [table for table in SCHEMAS if table in statement or table == "runs"]
    return await tables.run(Scope(namespaces, since, until, named, asked.system), work)


def _notes(shown: int, left: int, system_runs: int) -> Iterator[str]:
    if left:
        total = shown + left
        way = (
            f"A limit of {total} gives them all."
            if total <= MAX_ROWS
            else f"A report has at most {MAX_ROWS:,} rows, so narrow it or use `histvault sql`."
        )
        yield f"These are the first {shown:,} of {total:,} rows. {way}"
    if system_runs:
        yield (
            f"Runs of Temporal's own workflows, such as its scheduler, are left out: "
            f"{system_runs:,}. The option `system` counts them too."
        )
