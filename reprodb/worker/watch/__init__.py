"""Watching a run: the hooks in torch, and those who hear from them."""
