"""Packs: their format, and reading, writing and rewriting them."""
