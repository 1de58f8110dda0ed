"""A case that runs on several ranks. Each runs the same code, and ends with the same record."""
