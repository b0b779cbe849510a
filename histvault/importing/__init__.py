"""Bringing in histories from files: Cloud export, native archival, and saved JSON."""
