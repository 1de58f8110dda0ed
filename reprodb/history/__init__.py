"""Questions about stored records, and searches for the transition that changed a result."""
