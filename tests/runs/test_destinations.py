"""Nothing that we did not write is replaced, and a trained model is never lost."""

import os
import shutil

import pytest
from PIL import Image

import cvae_fast as cf
from cvae_fast import train
from cvae_fast.data import decoding
from cvae_fast.errors import TrainingError
from cvae_fast.files import RUN_FILES
from tests.samples import command, write_bars

QUICK = "--steps", 2, "--method", "conditional-vae"


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    return write_bars(tmp_path / "photos", 60)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_overwriting_replaces_only_a_runs_own_files(photos, tmp_path):
    assert command("train", photos, *QUICK, "--out", "run") is None
    moved, weights = photos.rename(tmp_path / "run" / "photos"), tmp_path / "run" / "model.safetensors"
    (tmp_path / "run" / "notes.txt").write_text("mine")
    before, old_weights = contents(moved), weights.read_bytes()
    assert command("train", moved, *QUICK, "--seed", 1, "--out", "run", "--overwrite") is None
    assert contents(moved) == before
    assert weights.read_bytes() != old_weights
    assert {path.name for path in (tmp_path / "run").iterdir()} == {*RUN_FILES, "notes.txt", "photos"}


@pytest.mark.parametrize(("folder", "message"), [("run", "not a run folder"), ("run.partial", "in the way")])
def test_another_programs_files_are_not_taken_for_a_run(photos, tmp_path, folder, message):
    (tmp_path / folder).mkdir()
    for name in ("config.json", "model.safetensors", "losses.csv"):
        (tmp_path / folder / name).write_text('{"theirs": 1}')
    before = contents(tmp_path)
    assert message in command("train", photos, *QUICK, "--out", "run", "--overwrite")
    assert contents(tmp_path) == before


def test_an_existing_folder_is_filled_and_never_replaced(photos, tmp_path, monkeypatch):
    (tmp_path / "volume" / "lost+found").mkdir(parents=True)
    monkeypatch.chdir("volume")
    inode = (tmp_path / "volume").stat().st_ino
    assert command("train", photos, *QUICK, "--out", ".") is None
    assert (tmp_path / "volume").stat().st_ino == inode
    assert cf.load(".").concepts == ["cause", "effect", "other"]


def test_an_impossible_destination_is_refused_before_the_data_is_read():
    assert "labels.csv exists" in command("train", "nowhere", "--out", "photos/labels.csv/run")


def test_our_own_results_do_not_become_data(photos, monkeypatch):
    monkeypatch.chdir(photos)
    before = cf.load_data(".").digest
    assert command("train", ".", *QUICK) is None
    assert command("compare", ".", *QUICK, "--seeds", 1) is None
    data = cf.load_data(".")
    assert (len(data.train) + len(data.test), data.digest) == (60, before)


@pytest.mark.parametrize("stage", ["evaluate", "write_report"])
def test_a_model_outlives_a_failure_after_training(photos, tmp_path, monkeypatch, stage):
    with monkeypatch.context() as patch:
        patch.setattr(train, stage, None)
        assert "kept in run" in command("train", photos, *QUICK, "--out", "run")
    assert command("report", "run") is None
    assert {path.name for path in (tmp_path / "run").iterdir()} == set(RUN_FILES)


def test_a_model_that_could_not_be_finished_is_kept_and_says_so(photos, monkeypatch):
    monkeypatch.setattr(cf.CausalVAE, "finish", None)
    with pytest.raises(TrainingError, match="finishing it failed") as error:
        cf.fit(cf.load_data(photos), out="run", graph=[], steps=2)
    with pytest.warns(UserWarning, match="fits that follow training failed"):
        assert cf.load("run").encode(photos / "0001.png").equal(error.value.model.encode(photos / "0001.png"))


def test_compare_replaces_only_its_own_unedited_tables(photos, tmp_path):
    arguments = "compare", photos, *QUICK, "--out", "paper", "--seeds"
    assert command(*arguments, 1) is None
    assert command(*arguments, 2) is None
    (tmp_path / "paper" / "comparison.tex").write_text("mine")
    before = contents(tmp_path)
    assert "comparison.tex is not as cvae-fast wrote it" in command(*arguments, 3)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".gif", ".pdf", ".svg"])
def test_intervene_replaces_only_its_own_pictures(bars_run, photos, suffix):
    arguments = "intervene", bars_run, photos / "0000.png", "--set", "cause=5", "--out"
    assert command(*arguments, f"ours{suffix}") is None
    assert command(*arguments, f"ours{suffix}") is None
    shutil.copy(photos / "0001.png", f"theirs{suffix}")
    assert "did not write" in command(*arguments, f"theirs{suffix}")


@pytest.mark.parametrize("suffix", [".csv", ".dot", ".json"])
def test_discover_replaces_only_its_own_graphs(photos, suffix):
    arguments = "discover", photos / "labels.csv", "--graph", "cause:effect", "--out"
    assert command(*arguments, f"ours{suffix}") is None
    assert command(*arguments, f"ours{suffix}") is None
    shutil.copy(photos / "labels.csv", f"theirs{suffix}")
    assert "did not write" in command(*arguments, f"theirs{suffix}")


def test_stale_cache_files_go_and_others_stay(photos, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setenv("CVAE_FAST_CACHE", str(cache))
    monkeypatch.setattr(decoding, "MOST_BYTES_IN_MEMORY", 0)
    cf.load_data(photos)
    (first,) = cache.iterdir()
    shutil.copy(first, cache / f".123-{first.name}")
    os.utime(shutil.copy(first, cache / f"{'0' * 20}{first.name[20:]}"), (0, 0))
    os.utime(shutil.copy(first, cache / "mine.u8"), (0, 0))
    Image.new("L", (16, 24)).save(photos / "0005.png")
    cf.load_data(photos, size=cf.load_data(photos).image_shape)
    left = set(cache.iterdir())
    assert len(left) == 2
    assert cache / "mine.u8" in left
    assert first not in left
