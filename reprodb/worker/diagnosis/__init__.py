"""The runs that `explain` and `probe` ask for, beyond those of a record."""
