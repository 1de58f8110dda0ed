"""Probing case functions in this process."""

import pytest
from diagnose.conftest import context, explainer, one_thread

from reprodb.engine.side import Job
from reprodb.probes import prober

__all__ = ["context", "explainer", "one_thread"]  # fixtures that these tests share


@pytest.fixture
def probed(context):
    def run(case, name, **options):
        job = Job("case", "", None, "python", case)
        (finding,) = prober.probe(context, job, [name], prober.Options(**options))
        return finding.to_json()

    return run
