import gzip
import struct
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import cvae_fast as cf
from cvae_fast.causal.kinds import read_labels
from cvae_fast.data import decoding
from cvae_fast.data.preparation import Preparation
from cvae_fast.data.scenes import SCENES
from cvae_fast.data.tables import read_table
from tests.samples import assert_labels_match_pictures, bar_values, command, draw_bars, everything, write_bars


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "bars").mkdir()
    return write_bars(tmp_path / "bars", 30)


def test_pendulum_matches_the_authors_files_pixel_for_pixel(outside_data):
    theirs, scene = cf.load_data(outside_data / "pendulum-sample.zip"), SCENES["pendulum"]
    images, labels = everything(theirs)
    exact = scene.counterfactual(scene.values()[[0] * len(labels)], {"angle": labels[:, 0], "light": labels[:, 1]})
    assert theirs.concepts == list(scene.concepts)
    assert torch.equal(scene.render(exact), images)


def test_the_authors_flow_set(outside_data):
    data = cf.load_data(outside_data / "flow.zip")
    assert data.concepts == ["ball", "height", "flow", "hole"]
    assert (data.train.images.shape, len(data.test)) == ((5254, 3, 96, 96), 1620)


def test_a_scenes_counterfactual_reaches_descendants_and_keeps_own_noise():
    scene = SCENES["flow"]
    start = scene.values()[4000:4001]
    ball, height, _, _ = start[0]
    raised = height + 1 - (ball / 30) ** 3
    expected = [30, raised, 10 * (2 * 0.98 * raised * (12 / 3 - 0.5)) ** 0.5, 12]
    assert scene.counterfactual(start, {"ball": 30, "hole": 12})[0] == pytest.approx(expected)
    assert scene.counterfactual(start, {"flow": 20})[0, [0, 1, 3]] == pytest.approx(start[0, [0, 1, 3]])


def test_generate_writes_what_load_data_reads(tmp_path):
    assert command("generate", "flow", "--out", tmp_path / "out") is None
    written, built_in = cf.load_data(tmp_path / "out"), cf.load_data("flow")
    assert (written.concepts, len(written.train), len(written.test)) == (built_in.concepts, 6076, 2024)
    assert torch.equal(written.test.labels.sort(0).values, built_in.test.labels.sort(0).values)
    assert "not empty" in command("generate", "flow", "--out", tmp_path / "out")


def test_rows_match_by_name_in_any_order_and_missing_ones_are_unknown(folder):
    table = pd.read_csv(folder / "labels.csv").sample(25, random_state=0)
    table["file"] = [int(name[:4]) for name in table["file"]]  # as a spreadsheet leaves 0007
    table[["cause", "file", "effect", "other"]].to_csv(folder / "labels.csv", index=False)
    data = cf.load_data(folder)
    assert (len(data.train), len(data.test), everything(data)[1].isnan().all(1).sum()) == (24, 6, 5)
    assert_labels_match_pictures(data)


def test_a_zip_with_stray_files_and_chosen_concepts(folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "bars.zip", "w") as archive:
        for file in folder.iterdir():
            archive.write(file, f"bars/{file.name}")
        archive.writestr("__MACOSX/bars/._0001.png", "junk")
        archive.writestr("bars/.DS_Store", "junk")
    zipped = cf.load_data(tmp_path / "bars.zip", concepts=["other", "cause"])
    assert torch.equal(zipped.train.labels, cf.load_data(folder).train.labels[:, [2, 0]])


@pytest.mark.parametrize(
    "text",
    [
        "a,größe\n1.5,yes\n-2000.25,no\n3,\n",
        "\ufeffa;größe\r\n1,5;TRUE\r\n-2.000,25;false\r\n3;NA\r\n",
        'My survey,\n\na,größe,\n1.5,1,\n,,\n"-2,000.25",0,\n3,,\n',
        "a\tgröße\n 1.5 \t1\n\N{MINUS SIGN}2 000.25\t0\n3\n",
    ],
)
def test_sheets_as_people_save_them(tmp_path, text):
    (tmp_path / "sheet.csv").write_text(text, encoding="utf-8", newline="")
    table = read_table(tmp_path / "sheet.csv")
    assert list(table.columns) == ["a", "größe"]
    np.testing.assert_array_equal(read_labels(table).values, [[1.5, 1], [-2000.25, 0], [3, np.nan]])


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a;b\n1,234;1\n2,500;2\n", "decimals or thousands"), (b"1,2\n3,4\n", "header"), (b"a,b\n\x00\x01,1\n", "UTF-8")],
)
def test_sheets_that_cannot_be_read(tmp_path, content, message):
    (tmp_path / "sheet.csv").write_bytes(content)
    with pytest.raises(cf.InputError, match=message):
        read_labels(read_table(tmp_path / "sheet.csv"))


def test_problems_are_reported_together(folder):
    (folder / "0003.png").write_bytes(b"not a picture")
    (folder / "0004.png").write_bytes((folder / "0004.png").read_bytes()[:60])
    lines = (folder / "labels.csv").read_text().splitlines()
    (folder / "labels.csv").write_text("\n".join([*lines[:-1], "0029.png,tall,1,2", lines[1], "gone.png,1,2,3"]))
    with pytest.raises(cf.InputError) as error:
        cf.load_data(folder)
    for part in (
        "0003.png is not",
        "0004.png is not",
        "line 31: 'tall'",
        "line 32: '0000.png' is listed twice",
        "line 33: there is no image",
    ):
        assert part in str(error.value)


def test_missing_and_empty_places(tmp_path):
    with pytest.raises(cf.InputError, match="nowhere does not exist"):
        cf.load_data(tmp_path / "nowhere")
    with pytest.raises(cf.InputError, match="holds no images"):
        cf.load_data(tmp_path)


def test_every_kind_of_picture_reads_the_same(tmp_path):
    grey = draw_bars(bar_values(1))[0, 0].numpy()
    plain, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6
    plain.convert("RGB").save(tmp_path / "rgb.webp", lossless=True)
    plain.convert("P").save(tmp_path / "palette.png")
    plain.rotate(90, expand=True).save(tmp_path / "sideways.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([np.zeros((24, 16, 3), np.uint8), 255 - grey])).save(tmp_path / "transparent.png")
    batch = Preparation((1, 24, 16)).batch_of(sorted(tmp_path.iterdir()))
    assert len(batch) == 5
    assert (batch.int() - torch.tensor(grey)).abs().max() <= 1


def test_large_pictures_are_reduced_and_odd_ones_fitted(tmp_path):
    for i, size in enumerate([(400, 200), (400, 200), (50, 50)]):
        Image.new("RGB", size, "red").save(tmp_path / f"a_{i}.jpg")
    images, _ = everything(cf.load_data(tmp_path))
    assert images.shape == (3, 3, 64, 128)
    assert sorted((images[:, 1] > 200).float().mean((1, 2)).tolist()) == [0, 0, 0.5]
    assert cf.load_data(tmp_path, size=32).image_shape == (3, 16, 32)


def test_arrays_datasets_and_idx(tmp_path):
    values = bar_values(30)
    images = draw_bars(values)
    (tmp_path / "x-images-idx3-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">4I", 0x803, 30, 24, 16) + images.numpy().tobytes())
    )
    values[::-1].to_csv(tmp_path / "x-sheet.csv")
    dataset = torch.utils.data.TensorDataset(images / 255, torch.tensor(values.to_numpy()))
    for data in (
        cf.load_data(images[:, 0].numpy(), values),
        cf.load_data(dataset, concepts=list(values)),
        cf.load_data(tmp_path),
    ):
        assert (data.concepts, len(data.test)) == (list(values), 6)
        assert_labels_match_pictures(data)


def test_a_large_set_is_cached_and_changed_files_are_noticed(folder, monkeypatch):
    monkeypatch.setattr(decoding, "MOST_BYTES_IN_MEMORY", 0)
    assert_labels_match_pictures(cf.load_data(folder))
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "batch_of", None)
        cached = cf.load_data(folder)
    cached.train.images[0] = 7
    cached.train.release()
    assert (cached.train.images[0] == 7).all()
    Image.new("L", (16, 24), 9).save(folder / "0005.png")
    assert (everything(cf.load_data(folder))[0] == 9).flatten(1).all(1).sum() == 1
