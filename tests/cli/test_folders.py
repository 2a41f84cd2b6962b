"""Pictures and labels out, in folders that `train` reads back."""

import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import cvae_fast as cf
from cvae_fast.data.export import Batch, write_folder
from cvae_fast.data.pixels import as_bytes
from cvae_fast.data.streaming import PictureFiles
from tests.samples import bar_values, command, draw_bars, everything, write_pictures

NAMES = ["=1+1.png", "a.jpg", "a.png", "deep/er/高さ, 2.bmp", "old.gif"]


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "photos", bar_values(len(NAMES)), NAMES.__getitem__)
    return tmp_path / "photos"


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_intervene_writes_plain_pictures_that_train_reads(bars_run, bars_folder, tmp_path, capsys):
    assert command("intervene", bars_run, bars_folder, "--set", "other=5", "--out", "new") is None
    assert "600/600 images" in capsys.readouterr().err
    assert files_in(tmp_path / "new").keys() == files_in(bars_folder).keys()
    sheet = pd.read_csv("new/labels.csv", index_col="file")
    expected = cf.load(bars_run).counterfactual([bars_folder / name for name in sheet.index], {"other": 5})
    assert sheet.to_numpy() == pytest.approx(expected.values.numpy())
    assert np.array_equal(Image.open("new/0599.png"), as_bytes(expected.images)[599, 0])
    assert command("train", "new", "--method", "conditional-vae", "--steps", 1, "--out", "run") is None
    assert "left out the column 'other'" in capsys.readouterr().err
    assert cf.load("run").concepts == ["cause", "effect"]


def test_pictures_keep_their_names_and_each_setting_has_a_folder(bars_run, photos, tmp_path):
    assert command("intervene", bars_run, photos, "--set", "cause=3.5:12.5:2", "--out", "new") is None
    names = {f"{folder}/{name}".replace(".gif", ".gif.png") for folder in (1, 2) for name in NAMES}
    assert files_in(tmp_path / "new").keys() == {*names, "labels.csv"}
    images, labels = everything(cf.load_data("new"))
    assert sorted(labels[:, 0].tolist()) == [3.5] * 5 + [12.5] * 5
    assert (images.float() - draw_bars(labels)).abs().mean() < 5


def test_sample_matches_the_library_across_batches(bars_run):
    assert command("sample", bars_run, "--count", 300, "--set", "cause=4", "--seed", 3, "--out", "new") is None
    expected, sheet = (
        cf.load(bars_run).sample(300, {"cause": 4}, seed=3),
        pd.read_csv("new/labels.csv", index_col="file"),
    )
    assert sheet.to_numpy() == pytest.approx(expected.values.numpy())
    assert np.array_equal(Image.open(f"new/{sheet.index[-1]}"), as_bytes(expected.images)[-1, 0])


def test_encode_writes_a_sheet_for_the_pictures(bars_run, photos, capsys):
    assert command("encode", bars_run, photos, "--out", "values.csv") is None
    assert pd.read_csv("values.csv")["file"].tolist() == ["'=1+1.png", *NAMES[1:]]
    images, labels = everything(cf.load_data(photos, "values.csv"))
    torch.testing.assert_close(labels, cf.load(bars_run).encode(images))
    capsys.readouterr()
    assert command("encode", bars_run, photos / "a.png", photos / "deep") is None
    assert [line[:6] for line in capsys.readouterr().out.splitlines()] == ["file,c", "a.png,", '"deep/']


@pytest.mark.parametrize("channels", [3, 5])
def test_words_stay_text_and_any_channels_read_back(tmp_path, channels):
    images = torch.randint(256, (9, channels, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    table = pd.DataFrame({"@grade": ["=A1", "'+b", "c"] * 3, "file": -np.arange(9) / 8})
    write_folder([Batch([f"{i}.png" for i in range(9)], images, table)], tmp_path / "new")
    assert (tmp_path / "new" / "labels.csv").read_text().count("'") == 1 + 3 + 6
    data = cf.load_data("new")
    found, labels = everything(data)
    order = labels[:, 1].argsort(descending=True)
    assert data.concepts == ["@grade", "file"]
    assert [data.levels["@grade"][i] for i in labels[order, 0].int()] == table["@grade"].tolist()
    assert torch.equal(found[order], images)


def test_a_zips_names_stay_inside_the_folder(bars_run, photos, tmp_path):
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for name in (str(tmp_path / "absolute.png"), "../outer.png"):
            archive.writestr(zipfile.ZipInfo(name), (photos / "a.png").read_bytes())
    assert command("intervene", bars_run, "photos.zip", "--set", "cause=4", "--out", "new") is None
    assert {path.name for path in tmp_path.iterdir()} == {"photos", "photos.zip", "new"}
    assert len(files_in(tmp_path / "new")) == 2


def test_pictures_are_read_only_a_little_ahead(bars_run, bars_folder, monkeypatch):
    files, opened, real_open = PictureFiles([bars_folder]), [], Image.open
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(Image, "open", lambda file, **options: opened.append(file) or real_open(file, **options))
    batches = files.batches(cf.load(bars_run).preparation, 32)
    next(batches)
    batches.close()
    assert 32 <= len(opened) < len(files.names) / 2


def test_nothing_is_replaced_unasked_or_left_half_written(bars_run, photos, tmp_path):
    shutil.copy(photos / "a.png", "values.csv")
    (photos / "z.png").write_text("no picture")
    before = files_in(tmp_path)
    assert "not empty" in command("intervene", bars_run, photos, "--set", "cause=4", "--out", photos)
    assert "not empty" in command("sample", bars_run, "--count", 1, "--out", "values.csv")
    assert "--overwrite" in command("encode", bars_run, photos, "--out", "values.csv")
    assert "z.png is not a readable" in command("encode", bars_run, photos, "--out", "values.csv", "--overwrite")
    assert "z.png is not a readable" in command("intervene", bars_run, photos, "--set", "cause=4", "--out", "new")
    assert "give --out a folder" in command("intervene", bars_run, photos, "--set", "cause=4", "--out", "new.png")
    assert "nowhere does not exist" in command("encode", bars_run, "nowhere")
    assert files_in(tmp_path) == before
    (photos / "z.png").rename(photos / "caf\udce9.png")
    assert "is not UTF-8" in command("encode", bars_run, photos)
    assert not (tmp_path / "new").exists()
    assert command("encode", bars_run, photos / "a.png", "--out", "values.csv", "--overwrite") is None
    assert len(pd.read_csv("values.csv")) == 1
