"""Running cases and gathering the evidence that the judges ask for."""
