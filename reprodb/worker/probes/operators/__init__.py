"""For the `operators` probe: each call made again in float64. `explain` asks for it too."""
