"""Small histories written by hand, for what a current server will not make on request."""

import base64
import json
import uuid
from datetime import timedelta

from histvault.importing.conversion import Converter
from histvault.model.runs import RunKey
from histvault.model.times import rfc3339
from tests.support import NOON, store_runs

FIRST_TASK = [
    ("WorkflowTaskScheduled", {}),
    ("WorkflowTaskStarted", {"scheduledEventId": 2}),
    ("WorkflowTaskCompleted", {"scheduledEventId": 2}),
]
COMPLETED = ("WorkflowExecutionCompleted", {})


def run_id(number):
    return str(uuid.UUID(int=number))


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def payload(value):
    return {"metadata": {"encoding": encoded("json/plain")}, "data": encoded(json.dumps(value))}


def failure(kind, message, **more):
    return {"message": message, "applicationFailureInfo": {"type": kind}, **more}


def failed(kind, message, **more):
    return "WorkflowExecutionFailed", {"failure": failure(kind, message, **more)}


def events_of(workflow_id, *steps, number=1, at=NOON, **start):
    """As JSON, a second apart. Each step is an event's type and its attributes."""
    start = {
        "workflowType": {"name": "Delivery"},
        "workflowId": workflow_id,
        "originalExecutionRunId": run_id(number),
    } | start
    return [
        {
            "eventId": str(index + 1),
            "eventTime": rfc3339(at + timedelta(seconds=index)),
            "eventType": kind,
            f"{kind[0].lower()}{kind[1:]}EventAttributes": attributes,
        }
        for index, (kind, attributes) in enumerate([("WorkflowExecutionStarted", start), *steps])
    ]


async def store_events(repo, *runs):
    """Into the namespace `shop`."""
    histories = {}
    for events in runs:
        start = events[0]["workflowExecutionStartedEventAttributes"]
        key = RunKey("shop", start["workflowId"], start["originalExecutionRunId"])
        histories[key] = Converter("raw").history(events).SerializeToString()
    await store_runs(repo, histories)
