"""A function case: building it, running its passes, and naming its tensors."""
