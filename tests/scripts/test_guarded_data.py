"""Large data files and caches under the guard."""

import contextlib
import sqlite3

import numpy as np
import pytest

from .conftest import everything, failed_attempts, loop, record, use_kernel

BOTH = pytest.mark.parametrize("kernel", ["everything", "nothing"])
HEAD = """
    import os, sqlite3, tempfile, numpy
    def _copied():
        top = os.path.dirname(os.path.realpath(tempfile.gettempdir()))
        return int(os.popen(f"du -sm {top}").read().split()[0])
"""


@pytest.fixture
def with_data(project):
    for name in ("train", "other", "third"):
        np.ones(2**22, "float32").tofile(project.path / f"{name}.bin")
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
    def mapped_in_place():
        array = numpy.memmap("other.bin", "float32")
        array += 1
        del array
        assert numpy.memmap("other.bin", "float32")[0] == 2
    def mapped_by_torch():
        import torch
        torch.UntypedStorage.from_file("third.bin", shared=True, nbytes=4).fill_(0)
        assert numpy.fromfile("third.bin", "float32", 1) == 0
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
    old, new = "snapshots/" + "1" * 40, "snapshots/" + "2" * 40
    for name in ("exp1/best.pt", "models--a--old/refs/main", f"models--a--old/{old}/file"):
        project.write(f"../cache/{name}", "mine")
    gains = {f"models--a--old/{new}/file", f"models--a--new/{new}/file", "models--a--old/blobs/3"}
    others = f"""exp1/last.pt exp2/last.pt me/runs/exp/train/dataset_info.json
        models--a--old/refs/main models--a--old/{old}/trained models--a--new/blobs/2.incomplete"""
    before = f"""
        import pathlib, shutil
        shutil.rmtree(os.environ["HF_DATASETS_CACHE"] + "/exp1")
        shutil.rmtree(os.environ["HF_HUB_CACHE"] + "/models--a--old/{old}")
        for name in {[*gains, *others.split()]}:
            path = pathlib.Path(os.environ["HF_HUB_CACHE"], name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("new")
    """
    cache = tmp_path / "cache"
    files = everything(cache)
    variables = dict.fromkeys(["HF_HUB_CACHE", "HF_DATASETS_CACHE"], str(cache))
    project.write("train.py", loop(before, "raise SystemExit"))
    record(project, env=variables, code=2)
    assert everything(cache) == files  # a run that fails may leave half a download
    project.write("train.py", loop(before))
    record(project, env=variables)
    after = everything(cache)
    assert files.items() <= after.items()
    assert {str(p.relative_to(cache)) for p in after.keys() - files.keys() if after[p]} == gains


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
    before = f"""
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer
        if not os.path.exists("{tmp_path}/hf/hub"):  # in the first run alone
            for folder in ("cache", "{tmp_path}/elsewhere", None):
                file = hf_hub_download("distilbert/distilgpt2", "tokenizer.json", cache_dir=folder)
                assert Tokenizer.from_file(file).encode("a").ids
    """
    project.write("train.py", loop(before))
    record(project, env={"HF_HOME": str(tmp_path / "hf")})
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
