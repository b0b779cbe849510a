"""Checking a deployment against what one role needs, without changing anything that lasts."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from histvault.doctor import services, storage
from histvault.doctor.checks import Checks
from histvault.errors import needs_extra
from histvault.settings import Settings

if TYPE_CHECKING:
    from histvault.temporal.connection import Connection


async def examine(
    checks: Checks, role: str, settings: Settings, connection: "Callable[[], Connection]"
) -> None:
    is_writer = role in ("archive", "produce", "consume")
    summary = await storage.check_archive(checks, settings, writes=is_writer)
    if is_writer:
        from histvault.doctor.temporal import check_temporal

        await check_temporal(checks, settings, connection, summary, lists=role != "consume")
    if role in ("produce", "consume") or (role == "serve" and settings.kafka_brokers):
        async with checks.of("Kafka", "settings", quiet=True):
            with needs_extra("kafka"):
                from histvault.doctor.kafka import check_kafka
        if not checks.has_failed("Kafka"):
            await check_kafka(checks, settings, role, summary.archive_id)
    if role == "serve":
        await services.check_serving(checks, settings, connection)
    if settings.codec_endpoint and not is_writer:
        await services.check_codec(checks, settings, next(iter(summary.namespaces), "default"))
