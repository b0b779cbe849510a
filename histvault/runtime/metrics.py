"""Every Prometheus metric that histvault exports."""

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

_BY_NAMESPACE = ["namespace"]
_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600, 6 * 3600, 86400, 7 * 86400)
_BYTES = tuple(4**power for power in range(5, 15))

DISCOVERED = Counter(
    "archival_workflows_discovered_total", "Closed runs that a scan handed on", _BY_NAMESPACE
)
RECONCILED = Counter(
    "archival_workflows_reconciled_total", "Runs that reconciliation handed on", _BY_NAMESPACE
)
ARCHIVED = Counter(
    "archival_workflows_archived_total", "Runs whose history was stored", _BY_NAMESPACE
)
FAILED = Counter(
    "archival_workflows_failed_total", "Attempts to archive a run that failed", _BY_NAMESPACE
)
LOST = Counter(
    "archival_workflows_lost_total", "Runs that Temporal deleted unarchived", _BY_NAMESPACE
)
DURATION = Histogram(
    "archival_duration_seconds", "From a batch's claim to its commit", buckets=_SECONDS
)
LAG = Histogram(
    "archival_lag_seconds", "From a run's close to its commit", _BY_NAMESPACE, buckets=_SECONDS
)
PAYLOAD_SIZE = Histogram(
    "archival_payload_size_bytes", "Size of a history before compression", buckets=_BYTES
)
STORAGE_WRITE_ERRORS = Counter("archival_storage_write_errors_total", "Failed writes to a store")
INDEX_WRITE_ERRORS = Counter(
    "archival_search_index_write_errors_total", "Failed writes to the catalog"
)
REFUSED = Counter(
    "archival_requests_refused_total",
    "Requests that failed for want of a credential or a permission",
    ["service"],
)
DEAD_LETTERS = Counter("archival_dead_letters_total", "Undecodable messages set aside")
THROTTLED = Counter(
    "archival_temporal_throttled_total", "Requests that Temporal throttled", _BY_NAMESPACE
)
OLDEST_UNARCHIVED_AGE = Gauge(
    "archival_oldest_unarchived_age_seconds",
    "Age of the oldest run not yet archived, unscanned and queued ones included",
    _BY_NAMESPACE,
)
SCANNED_UNTIL = Gauge(
    "archival_scanned_until_timestamp_seconds",
    "Every run that closed before this has a record",
    _BY_NAMESPACE,
)
RETENTION = Gauge("archival_retention_seconds", "The namespace's retention", _BY_NAMESPACE)
RUNS = Gauge("archival_runs", "Records by archival state", ["namespace", "state"])
LOST_RUNS = Gauge("archival_lost_runs", "Runs recorded as lost", _BY_NAMESPACE)
CONSUMER_LAG = Gauge(
    "archival_consumer_lag_messages", "Close events that the group has not finished", ["partition"]
)
OPEN_GAPS = Gauge("archival_open_gaps", "Gaps that nobody has acknowledged", _BY_NAMESPACE)
NAMESPACE_REFUSED = Gauge(
    "archival_namespace_refused", "1 while the namespace cannot be scanned", _BY_NAMESPACE
)
UNREACHABLE_STORES = Gauge(
    "archival_unreachable_stores", "Stores of the archive that cannot be read"
)
COPY_LAG = Gauge("archival_copy_lag_seconds", "How far the copy is behind the archive", ["copy"])
COPY_UNDELETED = Gauge(
    "archival_copy_undeleted_objects", "Removed objects that the copy still holds", ["copy"]
)
VERIFY_PROBLEMS = Gauge("archival_verify_problems", "Damage that has been found and not mended")
VERIFY_TIME = Gauge("archival_verify_timestamp_seconds", "When the last verification ended")
