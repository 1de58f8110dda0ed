"""Questions about stored records, and searches for the step that changed a result."""
