"""Why a result differs: `explain`, `compare` and `bisect`."""
