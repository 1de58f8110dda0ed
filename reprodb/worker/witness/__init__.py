"""The same case in float64, with the native run's random draws and, at ties, its decisions."""
