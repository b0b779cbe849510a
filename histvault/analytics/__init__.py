"""Answers from the archive: Parquet tables, SQL, reports, and the run log."""
