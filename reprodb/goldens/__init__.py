"""The life of a golden: record, accept, forget, verify and prune."""
