"""The runs that each probe asks for, under its name. They return numbers, never a pass."""
