"""Keeping a script from the user's files and trackers. docs/scripts.md lists what is covered."""
