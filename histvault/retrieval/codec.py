"""Decoding payloads through the reader's codec server. Nothing that it returns is kept."""

import asyncio
import urllib.request
from collections.abc import Iterable, Sequence
from contextlib import suppress
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import quote

from google.protobuf import json_format
from more_itertools import constrained_batches
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich.failures import chain_of, failure_in, is_encoded
from histvault.enrich.payloads import payloads_in, plain_json
from histvault.errors import BadInput, Outage, Refusal, ServiceError
from histvault.runtime.tasks import read_ahead

# Express, on which Temporal's TypeScript sample is built, takes 100 kB by default.
_REQUEST_BYTES = 90_000
_REQUESTS_AHEAD = 3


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
        async def decode(batch: list[Payload]) -> Sequence[Payload]:
            return await asyncio.to_thread(self._post, namespace, batch)

        batches = constrained_batches(payloads, _REQUEST_BYTES, get_len=_json_size, strict=False)
        async for batch, decoded in read_ahead(map(list, batches), decode, _REQUESTS_AHEAD):
            for old, new in zip(batch, decoded, strict=True):
                old.CopyFrom(new)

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
        except HTTPError as error:
            with error:
                if error.code != 413 or len(payloads) == 1:
                    raise _failure(error, payloads) from None
            half = len(payloads) // 2
            return [
                *self._post(namespace, payloads[:half]),
                *self._post(namespace, payloads[half:]),
            ]
        except (OSError, ValueError, HTTPException) as error:
            raise Outage("The codec server", error) from None
        except json_format.ParseError:
            raise Outage("The codec server", "its reply is not a list of payloads") from None
        if len(decoded.payloads) != len(payloads):
            raise Outage("The codec server", "it returned another number of payloads")
        return decoded.payloads


def _json_size(payload: Payload) -> int:
    return payload.ByteSize() * 4 // 3 + 64


def _failure(error: HTTPError, payloads: list[Payload]) -> ServiceError:
    cause = f"{error.code} {error.reason}"
    if error.code == 413:
        cause += f". Raise its limit on requests, for a payload of {len(payloads[0].data):,} bytes"
    elif error.code in (401, 403):
        # Other answers might quote a payload.
        with suppress(OSError, HTTPException):
            cause += f": {' '.join(error.read(200).decode(errors='replace').split())}"
    kind = Refusal if error.code < 500 and error.code != 429 else Outage
    return kind("The codec server", f"it would not decode: {cause}")


def _restore_messages(events: Iterable[HistoryEvent]) -> None:
    for failure in (each for event in events for each in chain_of(failure_in(event))):
        has_attributes = failure.HasField("encoded_attributes")
        attributes = plain_json(failure.encoded_attributes) if has_attributes else None
        if isinstance(attributes, dict):
            failure.message = str(attributes.get("message", ""))
            failure.stack_trace = str(attributes.get("stack_trace", ""))
            failure.ClearField("encoded_attributes")
