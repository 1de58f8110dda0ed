"""For the `resume` probe: a run that is stopped and resumed, and the state along the way."""
