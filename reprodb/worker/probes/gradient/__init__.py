"""For the `gradient` probe: finite differences of each function that a run calls."""
