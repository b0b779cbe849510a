"""Talking to Temporal over plain gRPC, which keeps the server's bytes exact."""
