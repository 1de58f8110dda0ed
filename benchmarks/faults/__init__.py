"""Faults done to a real golden folder. Each run raises AssertionError if a promise is broken."""
