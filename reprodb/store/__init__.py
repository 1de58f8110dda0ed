"""The golden folder. Files are named by content and never rewritten; see docs/format.md."""
