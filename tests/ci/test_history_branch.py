"""Appending runs to the history branch, and pulling them."""

import base64
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import numpy as np
import pytest
from conftest import Project
from fake_github import TOKEN, listening
from made_up import golden

from reprodb import git
from reprodb.ci import branch
from reprodb.ci.event import Event
from reprodb.schema.records import Provenance, Record
from reprodb.store.folder import Store


@pytest.fixture
def remote(project, tmp_path):
    path = tmp_path / "remote.git"
    project.git("init", "-q", "--bare", str(path))
    for key in ("uploadpack.allowFilter", "uploadpack.allowAnySHA1InWant", "http.receivepack"):
        project.git("-C", str(path), "config", key, "true")
    project.git("remote", "add", "origin", str(path))
    return path


def runs(folder, number):
    record = Record("case", environment={"job": number}, arrays={"a": np.arange(number + 1.0)})
    return folder / str(number), Store(folder / str(number)).save(record).id


def test_eight_concurrent_pushes_lose_nothing(project, remote, tmp_path):
    saved, start = [runs(tmp_path, number) for number in range(16)], threading.Barrier(8)

    def push(pair):
        start.wait()
        return branch.append(remote.as_uri(), pair[0], "golden", "runs")

    with ThreadPoolExecutor(8) as pool:  # first to create the branch, and then to extend it
        assert [*pool.map(push, saved[:8]), *pool.map(push, saved[8:])] == [1] * 16
    assert branch.append(remote.as_uri(), saved[0][0], "golden", "again") == 0
    assert project.git("-C", str(remote), "rev-list", "--count", branch.BRANCH) == "16"
    project.git("-C", str(remote), "fsck", "--strict")
    assert project.json("pull") == {
        "pulled": {"case": 16},
        "present": 0,
        "pruned": 0,
        "problems": [],
    }
    store = Store(project.path / "golden")
    assert {store.load(r).id for r in store.records("case")} == {name for _, name in saved}
    assert "No new runs; 16 already here" in project.run("pull").stdout
    assert project.git("branch", "--list") == project.git("ls-files") == ""


def test_pull_leaves_out_what_was_pruned(project, remote, tmp_path):
    for second in range(5):
        run = Record("case", provenance=Provenance(f"2020-01-01T00:00:0{second}"))
        Store(tmp_path / "ci").save(run)
    branch.append(remote.as_uri(), tmp_path / "ci", "golden", "runs")
    project.run("pull")
    project.run("prune", "--keep=2")
    assert "No new runs; 2 already here, and 3 that you pruned" in project.run("pull").stdout
    shutil.rmtree(project.path / "golden/.cache")
    assert project.json("pull")["pulled"] == {"case": 3}


class GitOverHttp(BaseHTTPRequestHandler):
    def serve(self):
        wanted = "basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
        if self.headers.get_all("Authorization") != [wanted]:
            return self.send_error(403)
        path, _, query = self.path.partition("?")
        variables = {
            "GIT_PROJECT_ROOT": self.server.root,
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "PATH_INFO": path,
            "QUERY_STRING": query,
        }
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = subprocess.check_output(
            ["git", "http-backend"], input=body, env={**os.environ, **variables}
        )
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + answer)

    do_GET = do_POST = serve


def test_the_token_authorizes_git_over_http(remote, tmp_path):
    with listening(GitOverHttp, root=str(tmp_path)) as server:
        url, config = f"{server}/remote.git", Event(server=server).git_config(TOKEN)
        for number in (0, 1):
            assert branch.append(url, runs(tmp_path, number)[0], "a/golden", "runs", config) == 1
        with pytest.raises(git.GitError, match="403") as caught:
            branch.append(url.replace("//", "//me:secret@"), tmp_path / "0", "golden", "runs")
    assert "secret" not in str(caught.value)


def test_a_refused_push_gives_up_with_gits_reason(remote, tmp_path):
    (remote / "hooks").mkdir(exist_ok=True)
    (remote / "hooks/pre-receive").write_text("#!/bin/sh\necho protected branch\nexit 1\n")
    (remote / "hooks/pre-receive").chmod(0o755)
    with pytest.raises(git.GitError, match="protected branch"):
        branch.append(str(remote), runs(tmp_path, 0)[0], "golden", "runs")


def test_pull_takes_sound_runs_and_nothing_else(project, remote, tmp_path):
    assert "Set `history: true`" in project.run("pull", code=2).stderr
    assert "Check --remote" in project.run("pull", "--remote=nowhere", code=2).stderr
    other = Project(tmp_path / "other")
    store = Store(other.path / "golden")
    good, torn, _ = (
        store.save(record)
        for record in (
            *(Record("case", arrays={"a": np.arange(size)}) for size in (1.0, 2.0)),
            golden(case="case"),
        )
    )
    store.data_path("case", torn.data).write_bytes(b"torn")
    other.write(f"golden/case/runs/run-{'0' * 12}-{'0' * 8}.json", "{")
    other.write("golden/case/runs/conftest.py", "")
    other.commit()
    other.git("push", "-q", str(remote), f"main:{branch.BRANCH}")
    assert len(project.json("pull", code=2)["problems"]) == 2
    assert [record.id for record in Store(project.path / "golden").records("case")] == [good.id]
    assert len([name for name in project.files() if name.startswith("golden/case")]) == 2
    assert "Check --golden" in project.run("pull", "--golden=other", code=2).stderr


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://github.com/o/r", ("github.com", "o/r")),
        ("git@GitHub.com:o/r.js.git", ("github.com", "o/r.js")),
        ("ssh://git@git.example:22/o/r.git/", ("git.example", "o/r")),
        ("/srv/git/r.git", None),
    ],
)
def test_remotes_name_their_repository(url, expected):
    assert git.hosted_at(url) == expected
