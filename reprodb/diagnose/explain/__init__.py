"""`explain`: the first module and operator that differ, and what restores the bits."""
