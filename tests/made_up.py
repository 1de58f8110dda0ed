"""Invented records, for histories that no one machine can produce. They never leave the tests."""

import dataclasses
import hashlib
import itertools

import numpy as np

from reprodb.history import analysis
from reprodb.history.entries import summarise, when
from reprodb.schema.records import Fingerprint, Measurement, Provenance, Record, digest
from reprodb.schema.tensor_ids import parse_id

USUAL = {"device": "cpu", "torch": "2.5.1", "threads": 1, "cpu_capability": "AVX2"}

_ticks = itertools.count()


def _fingerprint(values):
    sha256, norm = hashlib.sha256(values.data).hexdigest(), float(np.linalg.norm(values))
    return Fingerprint("float32", [len(values)], sha256, norm, float(abs(values).max()))


def run(bits=0, *, case="net", code="a", weights=0, repeats=True, far=False, **facts):
    """`bits` moves the output by that many last places, and `far` doubles the gradient."""
    output = (np.ones(4, np.float32).view(np.int32) + np.int32(bits)).view(np.float32)
    results = {"output": output, "grad.weight": np.full(4, 1 + far, np.float32)}
    start = np.full(4, 1 + weights, np.float32)
    tick = next(_ticks)
    return Record(
        case,
        id=f"{tick:012x}",
        environment={**USUAL, **facts},
        provenance=Provenance(f"2020-01-01T00:00:00.{tick:09}", digest(code)[:40]),
        sources={"cases.py": digest(code)[:16]} if code else {},
        measurement=Measurement("float32", repeats=repeats),
        state={parse_id("param.weight"): _fingerprint(start)},
        tensors={parse_id(name): _fingerprint(values) for name, values in results.items()},
        arrays={"state/param.weight": start} | {f"values/{n}": v for n, v in results.items()},
    )


def golden(*arguments, **options):
    return dataclasses.replace(run(*arguments, **options), kind="golden", role="baseline")


def analysed(*records):
    """Without a store: every difference counts as rounding."""
    verdict = {"verdict": "rounding", "tensors": []}
    entries = sorted((summarise(record, record.id) for record in records), key=when)
    return analysis.analyse(entries, lambda old, new: verdict)


def blamed(*records):
    return [(item["changes"], item["certain"]) for item in analysed(*records)["breaks"]]
