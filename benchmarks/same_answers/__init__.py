"""Proof that a change to reprodb's own structure keeps its behaviour. See docs/development.md."""
