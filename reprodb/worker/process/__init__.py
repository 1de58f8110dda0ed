"""The state of the worker's process: its settings, imports, memory and source files."""
