"""Running the atlas on every release of torch, and measuring what it foretells."""
