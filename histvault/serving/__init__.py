"""Serving the archive: HTTP, MCP, Temporal's gRPC API, and who may read what."""
