"""For the `batch` probe: where the samples are, padding them, and where they reach each other."""
