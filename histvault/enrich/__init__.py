"""Pure functions from a history to what can be said about its run."""
