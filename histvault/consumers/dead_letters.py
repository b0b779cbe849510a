"""Setting aside messages that are not close events."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from histvault.errors import BadInput, HistvaultError
from histvault.kafka import Kafka, Message
from histvault.model.close_event import MAX_MESSAGE_BYTES, CloseEvent, decode_close_event
from histvault.runtime import metrics
from histvault.runtime.logs import log

_WINDOW_SECONDS = 60


class TooManyDeadLetters(HistvaultError):
    """The error that halts a consumer when undecodable messages flood in."""


def decode_messages(
    kafka: Kafka, messages: Iterable[Any]
) -> tuple[list[CloseEvent], list[tuple[Any, str]]]:
    """The close events, and the other messages with what is wrong with each."""
    events, undecodable = [], []
    for message in messages:
        try:
            if kafka.is_foreign(message):
                raise BadInput("Another archive has published it. Give each its own kafka_topic.")
            event = decode_close_event(message.value or b"")
            events.append(
                event
                if kafka.is_from_histvault(message)
                else event.renamed(kafka.settings.archive_as)
            )
        except BadInput as error:
            undecodable.append((message, str(error)))
    return events, undecodable


class DeadLetters:
    """The topic to which undecodable messages go, with the limit on their rate."""

    def __init__(self, kafka: Kafka, producer: Any) -> None:
        self._kafka, self._producer = kafka, producer
        self._recent: deque[float] = deque()

    def admit(self, undecodable: list[tuple[Any, str]]) -> None:
        """Raises TooManyDeadLetters, since a bad deploy must not empty the topic."""
        limit, now = self._kafka.settings.max_dead_letters, time.monotonic()
        self._recent += [now] * len(undecodable)
        while self._recent and self._recent[0] < now - _WINDOW_SECONDS:
            self._recent.popleft()
        if len(self._recent) > limit:
            message, cause = undecodable[-1]
            raise TooManyDeadLetters(
                f"Halting: more than {limit} undecodable messages in a minute, such as offset "
                f"{message.offset} of partition {message.partition} of {message.topic}. {cause} "
                "They are still in the topic. Fix their publisher, and raise max_dead_letters to "
                "get past them."
            )

    async def publish(self, undecodable: list[tuple[Any, str]]) -> None:
        letters = []
        for message, cause in undecodable:
            origin = {
                "topic": message.topic,
                "partition": message.partition,
                "offset": message.offset,
            }
            log.warning("dead-lettering a message", **origin, cause=cause)
            headers = [
                (name, str(value).encode()) for name, value in {"cause": cause, **origin}.items()
            ]
            # Cut, so that an oversized message cannot be too large for this topic too.
            key, value = (
                part and part[:MAX_MESSAGE_BYTES] for part in (message.key, message.value)
            )
            letters.append(Message(key, value or b"", headers))
        await self._kafka.publish(self._producer, self._kafka.dead_letter_topic, letters)
        metrics.DEAD_LETTERS.inc(len(letters))
