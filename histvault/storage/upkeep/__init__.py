"""Sealing, compaction, erasure, verification, repair, rebuild and copying. None takes a lock."""
