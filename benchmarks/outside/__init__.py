"""Judges reprodb on code written elsewhere. Run it with `python -m benchmarks.outside`."""
