"""Plain data that the parent and the worker share."""
