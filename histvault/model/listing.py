"""The search attributes that Temporal sets without an event, so that only its index has them."""

from collections.abc import Mapping
from typing import Any

from histvault.model.runs import AttributeType

EXTERNAL_COUNT, EXTERNAL_BYTES = "TemporalExternalPayloadCount", "TemporalExternalPayloadSizeBytes"
LISTED_TYPES: dict[str, AttributeType] = {
    "BuildIds": "KeywordList",
    "BinaryChecksums": "KeywordList",
    "TemporalWorkerDeployment": "Keyword",
    "TemporalWorkerDeploymentVersion": "Keyword",
    "TemporalUsedWorkerDeploymentVersions": "KeywordList",
    "TemporalWorkflowVersioningBehavior": "Keyword",
    "TemporalReportedProblems": "KeywordList",
    "TemporalPauseInfo": "KeywordList",
    EXTERNAL_COUNT: "Int",
    EXTERNAL_BYTES: "Int",
}

Listed = dict[str, int | str | list[str]]


def listed_among(attributes: Mapping[str, Any]) -> Listed:
    return {name: value for name, value in attributes.items() if name in LISTED_TYPES}
