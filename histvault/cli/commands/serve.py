"""The command `histvault serve`."""

import click

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.errors import needs_extra


@command(
    "serve",
    [
        click.option("--host", help="The address to listen on (127.0.0.1)."),
        click.option(
            "--http-port", metavar="PORT", help="For the web page, the API and MCP (8240)."
        ),
        click.option("--grpc-port", metavar="PORT", help="For Temporal's CLI, SDKs and UI (7240)."),
        click.option(
            "--upstream", metavar="HOST:PORT", help="Put the archive behind this live cluster."
        ),
    ],
    options.CODEC,
    options.PROFILE,
    options.TEMPORAL,
)
async def serve(call: Invocation) -> int:
    """Serve the web page, the HTTP API, MCP and Temporal's gRPC API."""
    from histvault.cli.running import until_stopped

    with needs_extra("server"):
        from histvault.serving import server
        from histvault.serving.context import ServerContext

    return await until_stopped(
        call, lambda: server.serve(ServerContext(call.settings, call.connection))
    )
