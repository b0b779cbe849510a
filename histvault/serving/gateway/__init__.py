"""Temporal's own gRPC API over the archive, for its CLI, SDKs and Web UI."""
