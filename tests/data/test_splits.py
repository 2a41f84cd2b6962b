"""Which pictures are held out, and that no score comes from one that was trained on."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import cvae_fast as cf
from cvae_fast.data import decoding
from tests.samples import bar_values, command, draw_bars, pictures_in, write_pictures

QUICK = "--steps", 2, "--method", "conditional-vae"
VALUES = bar_values(60)
EVERY = [x.numpy().tobytes() for x in draw_bars(VALUES)]


def parts(data):
    return [sorted(map(EVERY.index, pictures_in(x))) if x else None for x in (data.train, data.validation, data.test)]


def rows(*bounds):
    return list(range(*bounds))


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["train", "train", "val"], [rows(40), None, rows(40, 60)]),
        (["Training", "Training", "TESTING"], [rows(40), None, rows(40, 60)]),
        (["set/train", "set/Valid", "set/test"], [rows(20), rows(20, 40), rows(40, 60)]),
        (["train/car", "train/train", "validation/train"], [rows(40), None, rows(40, 60)]),
        (["train2017", "train2017", "val2017"], [rows(40), None, rows(40, 60)]),
    ],
)
def test_folders_are_the_split(tmp_path, folders, expected):
    table = write_pictures(tmp_path, VALUES, lambda i: f"{folders[i // 20]}/{i}.png")
    assert parts(cf.load_data(tmp_path, table)) == expected


@pytest.mark.parametrize("words", [["train", "Val", "test"], [0, 1, 2]])
def test_a_column_is_the_split_and_no_concept(tmp_path, words):
    table = write_pictures(tmp_path, VALUES).assign(Split=np.repeat(words, 20))
    for data in (cf.load_data(tmp_path, table), cf.load_data(draw_bars(VALUES), table)):
        assert (data.concepts, parts(data)) == (list(VALUES), [rows(20), rows(20, 40), rows(40, 60)])
    with pytest.raises(cf.InputError, match="row 3: 'maybe' is not train"):
        cf.load_data(tmp_path, table.assign(Split=["train"] * 3 + ["maybe"] * 57))


def test_celebas_partition_in_its_official_place(tmp_path):
    table = write_pictures(tmp_path / "Img" / "faces", VALUES)
    for folder in ("Anno", "Eval"):
        (tmp_path / folder).mkdir()
    table.to_csv(tmp_path / "Anno" / "labels.csv", index=False)
    (tmp_path / "Eval" / "list_eval_partition.txt").write_text("".join(f"{i:04}.jpg {i // 20}\n" for i in range(60)))
    data = cf.load_data(tmp_path / "Img" / "faces", tmp_path / "Anno" / "labels.csv")
    assert parts(data) == [rows(20), rows(20, 40), rows(40, 60)]


@pytest.mark.parametrize("in_memory", [1 << 30, 0])
def test_a_pictures_side_depends_on_it_alone(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(decoding, "MOST_BYTES_IN_MEMORY", in_memory)
    held_out = parts(cf.load_data(draw_bars(VALUES), VALUES))[2]
    assert 6 <= len(held_out) <= 18
    fewer = VALUES.iloc[[*range(59, 14, -1)]].copy()
    table = pd.concat([write_pictures(tmp_path, fewer), write_pictures(tmp_path, fewer, "copy{}.bmp".format)])
    assert parts(cf.load_data(tmp_path, table))[2] == sorted(2 * [row for row in held_out if row >= 15])
    assert torch.equal(cf.load_data(tmp_path, table, size=12).test.labels, cf.load_data(tmp_path, table).test.labels)


def test_evaluate_scores_all_that_is_new_and_nothing_else(tmp_path, capsys):
    def scored(*data):
        assert command("evaluate", tmp_path / "run", *data, "--json") is None
        return json.loads(capsys.readouterr().out)["test_images"]

    write_pictures(tmp_path / "own", VALUES).to_csv(tmp_path / "own" / "labels.csv", index=False)
    write_pictures(tmp_path / "new", bar_values(30, seed=1)).to_csv(tmp_path / "new" / "labels.csv", index=False)
    data = cf.load_data(tmp_path / "own")
    assert command("train", tmp_path / "own", *QUICK, "--size", 12, "--out", tmp_path / "run") is None
    capsys.readouterr()
    assert (scored(), scored(tmp_path / "new")) == (len(data.test), 30)
    shutil.copytree(tmp_path / "own", tmp_path / "new" / "test", ignore=shutil.ignore_patterns("*.csv"))
    table = pd.read_csv(tmp_path / "new" / "labels.csv")
    assert cf.evaluate(cf.load(tmp_path / "run"), cf.load_data(tmp_path / "new", table))["test_images"] == 30 + len(
        data.test
    )
    with pytest.raises(cf.InputError, match="none is left to score"):
        cf.evaluate(cf.load(tmp_path / "run"), cf.load_data(data.train.images, data.train.labels, data.concepts))


def test_the_digest_covers_every_picture_and_label():
    values = bar_values(2000)
    data = cf.load_data(draw_bars(values), values)
    digests = {data.digest}
    for split in data.splits:
        for tensor in (split.images, split.labels):
            tensor.view(-1)[-1] += 1
            digests.add(data.digest)
    assert len(digests) == 5


def test_a_run_does_not_name_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "someone"))
    write_pictures(home / "photos", VALUES).to_csv(home / "sheet.csv", index=False)
    Image.new("L", (16, 24)).save(home / "photos" / "unlabelled.png")
    assert command("train", home / "photos", "--labels", home / "sheet.csv", *QUICK, "--out", tmp_path / "run") is None
    assert not any(b"someone" in path.read_bytes() for path in (tmp_path / "run").iterdir())
    assert command("evaluate", tmp_path / "run") is None
