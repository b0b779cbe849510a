"""Archives a steady stream of runs on the real servers while everything fails in turn."""
