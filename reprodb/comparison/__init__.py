"""The `compare` command: two implementations or two commits, with no golden."""
