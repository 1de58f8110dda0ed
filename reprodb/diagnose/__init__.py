"""Why a result differs: `explain` and `bisect`."""
