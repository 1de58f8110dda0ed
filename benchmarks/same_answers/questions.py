"""What the rule was asked and what it answered, one file for each question."""

import dataclasses
import functools
import hashlib
import json
import os
import pickle
from pathlib import Path


def in_plain(answer):
    """A verdict as JSON, or the name of the evidence that was asked for."""
    if dataclasses.is_dataclass(answer):
        answer = dataclasses.asdict(answer)
    return json.loads(json.dumps(answer, default=repr))


def _stored(folder, value):
    content = pickle.dumps(value)
    path = folder / hashlib.sha256(content).hexdigest()[:24]
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (partial := folder.parent / f"partial-{os.getpid()}-{id(value)}").write_bytes(content)
        partial.replace(path)
    return path.name


def _apart(folder, record):
    """Most arrays recur in many questions, so each is kept once."""
    arrays = {key: _stored(folder / "arrays", array) for key, array in record.arrays.items()}
    return dataclasses.replace(record, arrays=arrays)


def capturing(judge, folder):
    @functools.wraps(judge)
    def captured(golden, actual, tolerances, obtainable, command="", terms=None):
        question = {
            "records": [_apart(folder, golden), _apart(folder, actual)],
            "tolerances": list(tolerances),
            "obtainable": list(obtainable),
            "command": command,
            "terms": dict(vars(terms)) if terms else {},
            "test": os.environ.get("PYTEST_CURRENT_TEST", ""),
        }
        arguments = [golden, actual, tolerances, obtainable, command]
        try:
            answer = judge(*arguments, terms) if terms else judge(*arguments)
        except Exception as error:
            _stored(folder / "questions", {**question, "answer": {"raised": str(error)}})
            raise
        _stored(folder / "questions", {**question, "answer": in_plain(answer)})
        return answer

    return captured


def read(folder):
    for path in sorted(Path(folder, "questions").iterdir()):
        question = pickle.loads(path.read_bytes())
        for record in question["records"]:
            record.arrays = {
                key: pickle.loads(Path(folder, "arrays", name).read_bytes())
                for key, name in record.arrays.items()
            }
        yield question
