"""Histories with chosen contents, for archives that need no worker."""

import json
from datetime import timedelta

from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import History

from histvault.enrich.events import attributes_of, event_type
from tests.support import NOON


def payload(value, encoding=b"json/plain"):
    """Bytes are taken as they are."""
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    return Payload(metadata={"encoding": encoding}, data=data)


def payloads(*values):
    return {"payloads": [v if isinstance(v, Payload) else payload(v) for v in values]}


def history_of(key, *events, closed=NOON, failure=None, result=None, **start):
    """Each event is a type with its attributes. The start and the end are added."""
    start = {"workflow_type": {"name": "MadeUp"}, "workflow_id": key.workflow_id, **start}
    ending = ("WORKFLOW_EXECUTION_COMPLETED", {"result": result})
    if failure:
        ending = ("WORKFLOW_EXECUTION_FAILED", {"failure": {"message": failure}})
    history = History()
    for number, (kind, fields) in enumerate(
        [("WORKFLOW_EXECUTION_STARTED", start), *events, ending], 1
    ):
        event = history.events.add(event_id=number, event_type=event_type(kind))
        event.event_time.FromDatetime(closed - timedelta(milliseconds=len(events) + 2 - number))
        attributes = attributes_of(event)
        attributes.MergeFrom(type(attributes)(**fields))
        attributes.SetInParent()
    return history.SerializeToString()


def signal(name, *values):
    return "WORKFLOW_EXECUTION_SIGNALED", {"signal_name": name, "input": payloads(*values)}
