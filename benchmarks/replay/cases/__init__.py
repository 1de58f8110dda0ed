"""One case file for each repository. It is copied beside that repository's code, and runs there.

Inputs are drawn after the model, as most people write it. So they move whenever a commit makes the
model draw more or fewer numbers.
"""
