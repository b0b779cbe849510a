"""Compaction, erasure, migration, verification and rebuild. None needs a lock or a clock."""
