"""Is each operator as accurate as its conditioning allows?"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from reprodb.schema.calls import Accuracy, Audit
from reprodb.schema.records import CHANGED, ROUNDING
from reprodb.verdict import bounds
from reprodb.verdict.probes.finding import SKIPPED, Finding
from reprodb.verdict.results import some

_SHOWN = 5  # operators that pass


def _is_faulty(found: Accuracy) -> bool:
    return bounds.operator_is_off(found["epsilons"], found["allowed"])


def faults(audit: Audit) -> list[Accuracy]:
    return [each for each in audit["operators"] if _is_faulty(each)]


def is_nonfinite(found: Mapping[str, Any]) -> bool:
    """Whether a result that float64 has is NaN or infinite."""
    return bool(found["epsilons"] >= 1e300)


def least_accurate(audit: Audit) -> list[dict[str, Any]]:
    """Every fault, and the operators that come nearest to one."""
    listed = audit["operators"][: len(faults(audit)) + _SHOWN]
    return [{**each, "passed": not _is_faulty(each)} for each in listed]


def judge(audit: Audit, listed: list[dict[str, Any]]) -> Finding:
    """`listed` is from `least_accurate`, with files and lines."""
    facts = {
        "calls": audit["calls"],
        "audited": audit["audited"],
        "least_accurate": listed,
        "not_audited": audit["not_audited"],
    }
    if not audit["operators"]:
        if audit["not_audited"]:
            return Finding(SKIPPED, "No operator could be audited.", facts=facts)
        return Finding(SKIPPED, "No operator rounds to less than float64.", facts=facts)
    if faulty := faults(audit):
        names = some(list(dict.fromkeys(each["name"] for each in faulty)))
        message = f"Less accurate than its conditioning excuses: {names}."
        return Finding(CHANGED, message, _advice(faulty[0]), facts)
    message = (
        f"{audit['audited']:,} of {audit['calls']:,} calls ran again in float64, and each is "
        "as accurate as its conditioning allows. The rest repeat those, or are listed."
    )
    return Finding(ROUNDING, message, facts=facts)


def _advice(found: Accuracy) -> str:
    if found["name"].endswith(".forward"):
        return (
            "Each of its operators is accurate. Look in that forward for a kernel launched past "
            "torch, a branch on the dtype, or a value that is too small for float16."
        )
    return (
        "Run it in a wider dtype, or on another back end or release. --repro writes the one call "
        "for a bug report."
    )
