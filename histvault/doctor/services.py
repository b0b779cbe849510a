"""Checking what readers rely on: the codec server, tokens, the issuer and the upstream."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from histvault.doctor.checks import Checks
from histvault.errors import needs_extra
from histvault.settings import Settings

if TYPE_CHECKING:
    from histvault.temporal.connection import Connection


async def check_codec(checks: Checks, settings: Settings, namespace: str) -> None:
    from temporalio.api.history.v1 import HistoryEvent

    from histvault.retrieval.codec import Codec

    # A codec server hands back what is not encoded.
    event = HistoryEvent()
    payloads = event.workflow_execution_started_event_attributes.input.payloads
    payloads.add(metadata={"encoding": b"json/plain"}, data=b"null")
    allow = "Check codec_endpoint and codec_auth."
    async with checks.of("Codec server", "decode", allow):
        await Codec(settings.codec_endpoint, settings.codec_auth).decode(namespace, [event])


async def check_serving(
    checks: Checks, settings: Settings, connection: "Callable[[], Connection]"
) -> None:
    async with checks.of("Serving", "access") as check:
        with needs_extra("server"):
            from histvault.serving import server
            from histvault.serving.context import ServerContext
        server.check_settings(context := ServerContext(settings, connection()))
        await context.authenticator.start()
        check.detail = f"{len(settings.tokens)} tokens, and {settings.oidc_issuer or 'no issuer'}."
    if settings.upstream and not checks.has_failed("Serving"):
        from histvault.doctor.temporal import check_server

        allow = "It must answer GetSystemInfo to anyone, and need no client certificate."
        async with checks.of("Serving", "upstream", allow) as check:
            await check_server(check, connection().anonymous(settings.upstream))
