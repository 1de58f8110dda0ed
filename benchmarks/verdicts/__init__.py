"""Counts false alarms and missed bugs. Run it with `python -m benchmarks.verdicts`."""
