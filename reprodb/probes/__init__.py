"""Questions about one case that need no golden.

Each is the `probe` of the module with its name. That measures, and its namesake in verdict/probes/
judges. This file imports none of them, so that --help stays quick.
"""

from typing import NamedTuple


class Probe(NamedTuple):
    question: str
    usual: bool = False  # whether a bare `reprodb probe` runs it


# In the order in which they run.
PROBES = {
    "repeat": Probe("Does every run give the same bits?", usual=True),
    "batch": Probe("Does a sample's result depend on its batch?", usual=True),
    "backend": Probe("Do torch's other kernels agree?", usual=True),
    "accumulate": Probe("Do the samples' gradients add up to the batch's?", usual=True),
    "train": Probe("Does training drift from run to run?", usual=True),
    "gradient": Probe("Is the gradient the derivative?"),
    "resume": Probe("Does a checkpoint lose any state?"),
    "operators": Probe("Is each operator as accurate as it should be?"),
}
