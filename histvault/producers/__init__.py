"""Finding closed runs: the scan, reconciliation and the due sweep."""
