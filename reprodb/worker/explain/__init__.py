"""The runs that `explain` asks for, beyond those of a record."""
