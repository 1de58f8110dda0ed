"""No run of a script touches the user's files, or reports anywhere."""

import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from .conftest import check, loop, record

EVERY_WAY = """
    import h5py, logging, numpy, pathlib, shutil, sqlite3, tempfile
    import safetensors.torch
    assert not os.path.exists(f"out/{step}.pt")  # which an earlier run would have left
    torch.save(model.state_dict(), f"out/{step}.pt")
    torch.save(model.state_dict(), "out/last.pt")
    model.load_state_dict(torch.load("out/last.pt", mmap=True))
    safetensors.torch.save_file(model.state_dict(), "out/model.safetensors")
    assert safetensors.torch.load_file("out/model.safetensors").keys() == model.state_dict().keys()
    with open(os.path.abspath("out/log.txt"), "a") as log:
        log.write("+")
    assert pathlib.Path("out/log.txt").read_text() == "mine" + "+" * (step + 1)
    numpy.save(os.environ["ELSEWHERE"], [step])
    with h5py.File("out/values.h5", "a") as file:
        file[str(step)] = step
    with sqlite3.connect("out/runs.db") as database:
        database.execute(f"create table t{step} (x)")
    with tempfile.NamedTemporaryFile(dir="out") as file:
        file.write(b"x")
    logging.FileHandler("link/train.log").close()
    os.chown("out/log.txt", -1, os.getgid())
    scratch = pathlib.Path(tempfile.gettempdir(), f"{step}.pt")
    scratch.touch(exist_ok=False)
    assert os.environ["WANDB_MODE"] == "disabled"
    shutil.rmtree("out/old", ignore_errors=bool(step))
    assert "old" not in os.listdir("out")
"""


def everything(folder):
    found = {p: p.is_file() and (p.read_bytes(), p.stat().st_ctime_ns) for p in folder.rglob("*")}
    return {p: seen for p, seen in found.items() if not {"golden", ".git"} & set(p.parts)}


def test_a_script_sees_its_own_writes_and_the_disk_does_not(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub").mkdir()
    monkeypatch.setenv("ELSEWHERE", str(tmp_path / "elsewhere.npy"))
    for name in ("log.txt", "last.pt", "model.safetensors", "old/deep/1.pt"):
        project.write(f"out/{name}", "mine")
    (project.path / "link").symlink_to("out")
    project.write("train.py", loop(after=EVERY_WAY))
    before = everything(tmp_path)
    record(project)
    assert check(project)["verdict"] == "identical"
    project.run("explain", "train", env={"OMP_NUM_THREADS": "1"})
    assert everything(tmp_path) == before


def test_a_write_that_cannot_be_redirected_is_refused(project):
    project.write("last.pt", "mine")
    project.write("train.py", loop("import io; io.FileIO('last.pt', 'w')"))
    assert "may not change your files" in record(project, code=2)["message"]
    assert project.files()["last.pt"] == b"mine"


def test_the_kernel_binds_other_programs(project):
    project.write("last.pt", "mine")
    project.write("train.py", loop("os.system('rm last.pt; touch new')"))
    if any("Landlock" in warning for warning in record(project)["warnings"]):
        pytest.skip("this system has no Landlock")
    assert project.files()["last.pt"] == b"mine" and "new" not in project.files()


def test_without_the_kernel_the_project_starts_no_program(tmp_path):
    text = """if True:
        import os, subprocess
        from reprodb.worker.guard import programs
        programs.watch(lambda file: file == "<string>", refuse=True)
        subprocess.run("git rev-parse HEAD", shell=True)
        for start in (lambda: os.system("touch new"), lambda: subprocess.run(["touch", "new"])):
            try:
                start()
            except PermissionError:
                print("refused")
    """
    done = subprocess.run(
        [sys.executable, "-c", text], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["refused"] * 2 and not list(tmp_path.iterdir())


def test_a_script_may_download_but_not_report(project):
    heard = []

    class Tracker(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.command)
            self.send_response(204)
            self.end_headers()

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Tracker) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        before = f"import requests; requests.get('{address}')\n"
        before += "assert os.environ['WANDB_MODE'] == 'disabled'"
        project.write("train.py", loop(before, f"requests.post('{address}', json=[step])"))
        message = record(project, code=2, env={"WANDB_MODE": "online", "no_proxy": "*"})["message"]
        server.shutdown()
    assert "refused a POST request to 127.0.0.1" in message and heard == ["GET"]


def test_a_run_that_resumes_the_users_checkpoint_says_so(project):
    resume = "if os.path.exists('last.pt'): optimizer.load_state_dict(torch.load('last.pt'))"
    project.write(
        "train.py",
        loop(resume, "torch.save(optimizer.state_dict(), 'last.pt')").replace("1000", "5"),
    )
    assert record(project, "train.py", "--name", "fresh")["warnings"] == []
    subprocess.run([sys.executable, "train.py"], check=True)
    assert "now reads last.pt" in check(project, "fresh", code=1)["message"]
    assert "resumed from a checkpoint" in record(project)["warnings"][0]


@pytest.mark.skipif(os.name != "posix", reason="it forks")
def test_random_file_operations_behave_as_on_a_real_disk(tmp_path):
    program = Path(__file__).with_name("random_operations.py")
    done = subprocess.run(
        [sys.executable, program, tmp_path, "150"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(results) == 150
    for real, guarded, before, after in results:
        assert guarded == real and after == before, real
