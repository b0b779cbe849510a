"""The archiver, and the Kafka loops that feed it."""
