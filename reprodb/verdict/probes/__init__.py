"""The judge of each probe: a pure function from what the probe measured to a `Finding`."""
