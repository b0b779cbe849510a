"""Decoding payloads through the reader's codec server. Nothing that it returns is kept."""

import asyncio
import urllib.request
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from google.protobuf import json_format
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich.failures import chain_of, failure_in, is_encoded
from histvault.enrich.payloads import payloads_in, plain_json
from histvault.errors import BadInput, Outage

_REQUEST_BYTES = 4 * 1024 * 1024


class Codec:
    """A client of a codec server."""

    def __init__(self, endpoint: str, authorization: str = "") -> None:
        if not endpoint.startswith(("http://", "https://")):
            raise BadInput("Decoding needs a codec server: set codec_endpoint to its http(s) URL.")
        self._endpoint, self._authorization = endpoint.rstrip("/"), authorization

    async def decode(self, namespace: str, events: Sequence[HistoryEvent]) -> None:
        """In place: every payload, and the messages of failures."""
        await self._replace(namespace, [each for event in events for each in payloads_in(event)])
        _restore_messages(events)

    async def decode_failures(self, namespace: str, events: Sequence[HistoryEvent]) -> None:
        failures = [each for event in events for each in chain_of(failure_in(event))]
        await self._replace(namespace, [f.encoded_attributes for f in failures if is_encoded(f)])
        _restore_messages(events)

    async def _replace(self, namespace: str, payloads: list[Payload]) -> None:
        start = size = 0
        for end, payload in enumerate(payloads, 1):
            size += len(payload.data)
            if size >= _REQUEST_BYTES or end == len(payloads):
                batch = payloads[start:end]
                for old, new in zip(
                    batch, await asyncio.to_thread(self._post, namespace, batch), strict=True
                ):
                    old.CopyFrom(new)
                start, size = end, 0

    def _post(self, namespace: str, payloads: list[Payload]) -> Sequence[Payload]:
        escaped = quote(namespace, safe="")
        request = urllib.request.Request(
            f"{self._endpoint.replace('{namespace}', escaped)}/decode",
            json_format.MessageToJson(Payloads(payloads=payloads), indent=None).encode(),
            {"Content-Type": "application/json", "X-Namespace": escaped},
        )
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        try:
            with urllib.request.urlopen(request, timeout=60) as reply:
                decoded = json_format.Parse(reply.read(), Payloads(), ignore_unknown_fields=True)
        except (OSError, ValueError) as error:
            raise Outage("The codec server", error) from None
        except json_format.ParseError:
            raise Outage("The codec server", "its reply is not a list of payloads") from None
        if len(decoded.payloads) != len(payloads):
            raise Outage("The codec server", "it returned another number of payloads")
        return decoded.payloads


def _restore_messages(events: Iterable[HistoryEvent]) -> None:
    for failure in (each for event in events for each in chain_of(failure_in(event))):
        attributes = plain_json(failure.encoded_attributes) if is_encoded(failure) else None
        if isinstance(attributes, dict):
            failure.message = str(attributes.get("message", ""))
            failure.stack_trace = str(attributes.get("stack_trace", ""))
            failure.ClearField("encoded_attributes")
