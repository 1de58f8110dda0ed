"""Verdicts from two records. Pure: no disk, no torch. docs/verdicts.md explains the rule."""

from reprodb.verdict.results import Comparison, Decision, TensorResult
from reprodb.verdict.rule import compare, identical

__all__ = ["Comparison", "Decision", "TensorResult", "compare", "identical"]
