"""Packs, the stores that hold them, the catalogs that index them, and their upkeep."""
