"""[tool.reprodb] as people really save it."""

import pytest

from reprodb import ReprodbError, config
from reprodb.schema.records import Tolerance

TABLE = """[tool.reprodb]
targets = ["cases.py"]
budget_mb = 2
rtol = 1e-3
[tool.reprodb.cases.net.tolerances]
"grad.*" = {atol = 1e-6}
"grad.head.*" = {rtol = 1e-2}
"""


@pytest.mark.parametrize(
    "saved",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace("budget_mb", "Budget-MB").replace("tool.reprodb", "tool.ReproDB").encode(),
        ("# caf\xe9\n" + TABLE).encode(),
    ],
)
def test_it_is_found_from_a_subfolder_and_read_however_it_was_saved(project, saved):
    (project.path / "pyproject.toml").write_bytes(saved)
    (project.path / "deep").mkdir()
    found = config.load(start=project.path / "deep")
    assert (found.root, found.targets, found.budget_mb) == (project.path, ["cases.py"], 2)
    assert found.tolerances("net@bfloat16") == [
        Tolerance("grad.head.*", rtol=1e-2),
        Tolerance("grad.*", atol=1e-6),
        Tolerance("*", rtol=1e-3),
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
@pytest.mark.parametrize("command", ["list", "init"])
def test_a_file_that_is_not_utf8_is_named_and_left_alone(project, encoding, command):
    (project.path / "pyproject.toml").write_bytes(("# caf\xe9\n" + TABLE).encode(encoding))
    before = project.files()
    assert "pyproject.toml is not UTF-8" in project.run(command, code=2).stderr
    assert project.files() == before


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("target = []", "Did you mean 'targets'"),
        ("targets = [1]", "list of strings"),
        ("timeout = -1", "at least 0"),
        ('device = "gpu"', "device must be cpu, cuda"),
        ("rtol = nan", "at least 0"),
        ('rtol = "1e-3"', "must be a number"),
        ("tolerances.output = 3", "rtol, atol or both"),
        ("cases.net.rtoll = 3", "Did you mean 'rtol'"),
        ("targets = [", "Cannot read"),
        pytest.param("#" * 2**20, "limit of 1 MB", id="huge"),
        pytest.param("a = " + "[" * 9999, "Cannot read", id="deep"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(project, line, advice):
    project.write("pyproject.toml", f"[tool.reprodb]\n{line}\n")
    with pytest.raises(ReprodbError, match=r"pyproject\.toml") as caught:
        config.load()
    assert advice in str(caught.value)
