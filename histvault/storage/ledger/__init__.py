"""The ledger: a hash-chained log in the store that says what the archive should hold."""
