"""Which records to find: a tree of conditions that each catalog compiles for itself."""
