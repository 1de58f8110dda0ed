"""Questions about stored records, such as which change of environment moved a result."""
