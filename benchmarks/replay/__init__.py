"""Replays the commits of public model repositories. Run it with `python -m benchmarks.replay`."""
