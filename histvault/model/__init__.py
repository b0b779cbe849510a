"""The values that every part shares: run keys, the record, the close event, rules and times."""
