"""Verdicts from two records. Pure: no disk, no torch. docs/verdicts.md explains the rule."""

from reprodb.compare.records import compare, identical
from reprodb.compare.results import Comparison, Decision, TensorResult

__all__ = ["Comparison", "Decision", "TensorResult", "compare", "identical"]
