"""Why a result differs: `explain` against a golden, and probes that need none."""
