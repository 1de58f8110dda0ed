"""Records are committed, so they hold no home path and no exception's message."""

import dataclasses
import functools

import pytest
import torch
from conftest import MODEL
from torch import nn

import reprodb
from reprodb import api, config
from reprodb.engine.check import require_public_target
from reprodb.engine.side import Job
from reprodb.errors import ReprodbError
from reprodb.goldens.record import record_case
from reprodb.schema.homes import without_home
from reprodb.schema.records import Record
from reprodb.store.folder import Store


def stored(project):
    files = {n: content for n, content in project.files().items() if n.startswith("golden/")}
    return " ".join(files).encode() + b" ".join(files.values())


def test_each_form_of_a_home_becomes_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", "/cluster/people/jane")
    homes = "/home/jane.roe", "/Users/jane", "/mnt/c/Users/jane", "/root", "/cluster/people/jane"
    for home in (*homes, r"C:\Users\Jane Roe", "c:/users/jane", r"D:\\Users\\jane"):
        for text in ("{}/a", "scans.{}/a", "('{}/a', 1)", "test[cpu-{}/a]"):
            assert without_home(text.format(home)) == text.format("~")
    monkeypatch.setenv("HOME", "/tmp")
    for text in ("/tmp/a", "loss/home/a", "./home/a", "a../home/a", "/homework/a", "~/home/a"):
        assert without_home(text) == text


def test_names_do_not_follow_the_rules_for_commands(monkeypatch):
    monkeypatch.setenv("HOME", "/tmp")
    assert without_home("/home/data/a") == "~/a"
    assert without_home("/data/home/jane/a") == "/data/home/jane/a"


def keyed(home, scale=1.0, **more):
    path = f"{home}/1.png"

    def build():
        layers, table = nn.ModuleDict({f"{home}/net": nn.Linear(3, 3)}), {path: torch.randn(3)}

        def model(batch):
            result = layers[f"{home}/net"](batch[path]) + table[path]
            return {path: result * scale, "/home/other/1.png": result.sin()}

        return {
            "model": model,
            "inputs": ({path: torch.randn(3, requires_grad=True)},),
            "predictions": f"output.{path}",
            "tolerances": {f"output.{home}/*": {"rtol": 1e-4}},
            **more,
        }

    return build


def test_no_name_holds_a_home_path_and_another_user_passes(project):
    case = functools.partial(keyed, loss=lambda output: sum(output.values()).square().sum())
    recorded = reprodb.record(case("/home/jane"), name="/home/jane/a")
    assert recorded and not recorded.to_json()["warnings"]
    assert b"jane" not in stored(project) and b"output.~/1.png'" in stored(project)
    assert reprodb.check(case("/Users/joe"), name="/Users/joe/a").verdict == "identical"
    assert reprodb.check(case("/Users/joe", 1.01), name="/Users/joe/a").verdict == "changed"


def test_gradients_that_depend_on_a_home_are_pointed_out(project):
    (warning,) = reprodb.record(keyed("/home/jane"), name="a").to_json()["warnings"]
    assert "another home folder gives other gradients" in warning
    assert warning in reprodb.check(keyed("/Users/joe"), name="a").to_json()["notes"]


def test_a_golden_that_holds_home_paths_still_checks(project, monkeypatch):
    with monkeypatch.context() as older:
        modules = "api schema.records schema.tensor_ids worker.case.contents"
        modules += " worker.measure.predictions"
        for module in modules.split():
            older.setattr(f"reprodb.{module}.without_home", str)
        assert reprodb.record(keyed("/home/jane"), name="/home/jane/a")
    assert b"grad.input.0./home/jane/1.png" in stored(project)
    for scale, verdict in ((1.0, "identical"), (1 + 1e-7, "rounding"), (1.01, "changed")):
        result = reprodb.check(keyed("/home/jane", scale), name="/home/jane/a")
        assert result.verdict == verdict, result


def test_the_parameters_of_a_test_hold_no_home_path(project):
    node = "test_a.py::test[/home/jane/1.png]"
    context, job = api.prepare(config.load(), (torch.sin, torch.ones(2)), node, None, None)
    api.run(context, dataclasses.replace(job, target=node, origin="pytest"), record_case)
    assert Store(context.project.golden).cases() == ["test_a.py::test[~/1.png]"]
    assert b"jane" not in stored(project)


def test_a_target_in_a_home_is_refused_unless_it_is_stored_already():
    job = Job("net", "../../home/jane/cases.py:net")
    require_public_target(job, [Record("net", target=job.target)])
    with pytest.raises(ReprodbError, match="leads through a home folder"):
        require_public_target(job, [Record("net", target="cases.py:net")])


def test_record_refuses_such_a_target(project):
    project.write("../home/jane/cases.py", MODEL)
    found = reprodb.record("../home/jane/cases.py:classifier").to_json()
    assert "leads through a home folder" in found["message"] and project.files() == {}


def test_the_words_of_an_exception_are_shown_and_not_stored(project):
    project.write(
        "cases.py",
        """
        import torch

        def refusing():
            def kernel(x):
                if x.dtype != torch.float32:
                    raise RuntimeError("key=madeup999")
                return x.sin()
            return kernel, torch.randn(3)
        """,
    )
    assert "key=madeup999" in project.run("record", "cases.py").stdout
    project.run("check", "--save", "--full")
    assert b"madeup999" not in stored(project) and b"it raised RuntimeError" in stored(project)
