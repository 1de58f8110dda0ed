"""For the `accumulate` probe: the loss of a few samples at a time, and the weight of each."""
