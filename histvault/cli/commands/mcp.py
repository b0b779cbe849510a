"""The command `histvault mcp`."""

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.errors import needs_extra


@command("mcp", options.CODEC)
async def mcp(call: Invocation) -> None:
    """Serve read-only MCP tools on standard input and output."""
    with needs_extra("server"):
        from histvault.serving.context import ServerContext
        from histvault.serving.mcp_tools import build_mcp

    call.prepare_for_work()
    context = ServerContext(call.settings, call.connection)
    async with context.opening():
        await build_mcp(context).run_stdio_async()
