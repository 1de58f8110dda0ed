"""Turning runs into a record: statistics, the trace, and what fits the budget."""
