"""Large data files and caches under the guard."""

import contextlib
import sqlite3

import numpy as np
import pytest

from .conftest import everything, failed_attempts, use_kernel

BOTH = pytest.mark.parametrize("kernel", ["everything", "nothing"])
HEAD = """
    import os, sqlite3, tempfile, numpy
    def _copied():
        top = os.path.dirname(os.path.realpath(tempfile.gettempdir()))
        return int(os.popen(f"cd {top} && du -sm").read().split()[0])
"""


@pytest.fixture
def with_data(project):
    np.ones(2**22, "float32").tofile(project.path / "train.bin")
    with contextlib.closing(sqlite3.connect(project.path / "train.db")) as database:
        database.executescript("create table t (x); insert into t values (zeroblob(16000000))")
    return project


@BOTH
def test_reading_copies_nothing(with_data, kernel):
    use_kernel(with_data, kernel)
    text = """
    def reading():
        assert numpy.memmap("train.bin", "float32")[:10].sum() == 10
        assert sqlite3.connect("train.db").execute("select count(*) from t").fetchall() == [(1,)]
        assert _copied() < 8
    """
    assert failed_attempts(with_data, HEAD + text) == {}


@BOTH
def test_a_script_sees_what_it_writes_to_them(with_data, tmp_path, kernel):
    use_kernel(with_data, kernel)
    text = """
    def mapped():
        numpy.memmap("train.bin", "float32")[5:][0] = 7
        assert numpy.fromfile("train.bin", "float32")[5] == 7
    def database():
        with sqlite3.connect("train.db") as database:
            database.execute("insert into t values (1)")
        assert sqlite3.connect("train.db").execute("select count(*) from t").fetchall() == [(2,)]
    """
    before = everything(tmp_path)
    assert failed_attempts(with_data, HEAD + text) == {}
    assert everything(tmp_path) == before


@BOTH
def test_a_cache_gains_downloads_and_nothing_else(project, tmp_path, kernel):
    use_kernel(project, kernel)
    for name in ("exp1/best.pt", "models--a--old/refs/main", "models--a--old/snapshots/1/file"):
        project.write(f"../cache/{name}", "mine")
    text = """
    import os, pathlib, shutil
    def _write(name):
        (path := pathlib.Path(os.environ["HF_HUB_CACHE"], name)).parent.mkdir(0o777, True, True)
        path.write_text("new")
    def using_it():
        shutil.rmtree(os.environ["HF_DATASETS_CACHE"] + "/exp1")
        shutil.rmtree(os.environ["HF_HUB_CACHE"] + "/models--a--old/snapshots/1")
        for name in ("exp1/last.pt", "exp2/last.pt", "models--a--old/refs/main"):
            _write(name)
        for name in ("old/snapshots/2/file", "new/snapshots/1/file", "new/blobs/2.incomplete"):
            _write(f"models--a--{name}")
    """
    cache = tmp_path / "cache"
    before = everything(cache)
    variables = dict.fromkeys(["HF_HUB_CACHE", "HF_DATASETS_CACHE"], str(cache))
    assert failed_attempts(project, text, env=variables) == {}
    after = everything(cache)
    assert before.items() <= after.items()
    gained = {str(path.relative_to(cache)) for path in after.keys() - before.keys() if after[path]}
    assert gained == {"models--a--old/snapshots/2/file", "models--a--new/snapshots/1/file"}


def test_compiled_code_may_keep_its_cache_at_home(project, tmp_path):
    use_kernel(project, "everything")
    project.write("../home/.config/other", "mine")
    text = """
    import ctypes, os
    def as_miopen_does():
        folder = os.environb[b"HOME"] + b"/.config/miopen"
        assert ctypes.CDLL(None).mkdir(folder, 0o755) == 0
        assert ctypes.CDLL(None).creat(folder + b"/kernels.db", 0o644) > 0
    """
    before = everything(tmp_path)
    assert failed_attempts(project, text, env={"HOME": str(tmp_path / "home")}) == {}
    assert everything(tmp_path) == before


@pytest.mark.pretrained
@BOTH
def test_a_download_from_the_hub_into_a_folder_of_the_scripts_choice(project, tmp_path, kernel):
    use_kernel(project, kernel)
    text = f"""
    def downloading():
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer
        for folder in ("cache", "{tmp_path}/elsewhere", None):
            file = hf_hub_download("distilbert/distilgpt2", "tokenizer.json", cache_dir=folder)
            assert Tokenizer.from_file(file).encode("a").ids
    """
    assert failed_attempts(project, text, env={"HF_HOME": str(tmp_path / "hf")}) == {}
    assert {path.name for path in tmp_path.iterdir()} == {"project", "hf"}
    (gained,) = tmp_path.glob("hf/hub/*/snapshots/*/tokenizer.json")
    assert gained.stat().st_size > 10**6 and not (project.path / "cache").exists()


@BOTH
def test_a_data_set_outside_the_default_cache(project, tmp_path, kernel):
    datasets = pytest.importorskip("datasets")
    use_kernel(project, kernel)
    for folder in (project.path / "data", tmp_path / "data"):
        datasets.Dataset.from_dict({"x": list(range(9))}).save_to_disk(folder)
    project.write("rows.json", '{"x": 1}')
    text = f"""
    import datasets
    def from_disk():
        for folder in ("data", "{tmp_path}/data"):
            assert len(datasets.load_from_disk(folder).shuffle().map(dict)) == 9
    def with_a_cache():
        for folder in ("cache", "{tmp_path}/cache"):
            rows = datasets.load_dataset("json", data_files="rows.json", cache_dir=folder)
            assert rows["train"][0] == dict(x=1)
    """
    before = everything(tmp_path)
    assert failed_attempts(project, text, env={"HF_HUB_OFFLINE": "1"}) == {}
    assert everything(tmp_path) == before
