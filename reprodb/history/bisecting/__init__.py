"""`bisect`: run one case at the stops of a line of interpreters, releases or commits."""
