"""`bisect`: run one case along a line of interpreters, releases or commits."""
