"""Pictures in every form give the same bytes, and new ones are prepared as a run's own were."""

import struct
import zlib

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import cvae_fast as cf
from cvae_fast.data.pixels import as_bytes
from tests.samples import assert_labels_match_pictures, bar_values, draw_bars, everything

VALUES = bar_values(40)
GREY = draw_bars(VALUES)[:, 0].numpy()
DEEP = {
    "8 bits in 16": GREY.astype("u2"),
    "10 bits": GREY.astype("u2") * 4,
    "14 bits": GREY.astype("u2") * 64 + 32,
    "32 bits": GREY.astype("i4") * 65793,
    "signed": GREY.astype("i4") * 16 - 1024,
    "floats": GREY.astype("f4") / 255,
    "large floats": GREY.astype("f4") * 16,
    "tiny floats": GREY.astype("f4") * 1e-5,
    "floats about 0": GREY.astype("f4") / 127.5 - 1,
}


def written(folder, pictures, suffix=".tif"):
    for i, picture in enumerate(pictures):
        Image.fromarray(picture).save(folder / f"{i}{suffix}")
    return VALUES.assign(file=[f"{i}{suffix}" for i in range(40)])


@pytest.mark.parametrize("name", DEEP)
def test_deep_pictures_are_scaled_from_the_sets_range(tmp_path, name):
    for data in (cf.load_data(tmp_path, written(tmp_path, DEEP[name])), cf.load_data(DEEP[name], VALUES)):
        assert_labels_match_pictures(data)
        for new in (tmp_path / "0.tif", DEEP[name][:1], GREY[:1] / 255):
            assert (as_bytes(data.preparation.batch_of(new)).int() - torch.tensor(GREY[0])).abs().max() <= 1


@pytest.mark.parametrize("odd", ["colour", "deep"])
def test_one_picture_that_the_first_look_misses_still_counts(tmp_path, odd):
    pictures = [*GREY]
    pictures[1] = np.stack([GREY[1], GREY[2], GREY[3]], 2) if odd == "colour" else DEEP["10 bits"][1]
    table = written(tmp_path, pictures)  # the first look takes every second file
    data = cf.load_data(tmp_path, table)
    assert data.preparation.shape[0] == 3 if odd == "colour" else data.preparation.span == (0, 1023)
    assert torch.equal(everything(data)[0], everything(cf.load_data(tmp_path, table, size=data.preparation))[0])


def test_12_bit_colour_in_a_png(tmp_path):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    colours = np.stack([GREY, 255 - GREY, GREY // 2], 3)
    for i, picture in enumerate(colours.astype(">u2") * 16):
        rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in picture))
        parts = chunk(b"IHDR", struct.pack(">2I5B", 16, 24, 16, 2, 0, 0, 0)), chunk(b"IDAT", rows), chunk(b"IEND", b"")
        (tmp_path / f"a_{i}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    images, labels = everything(cf.load_data(tmp_path))
    assert np.abs(images.permute(0, 2, 3, 1).int().numpy() - colours[labels[:, 0].long()]).max() <= 1


def test_a_run_keeps_its_range_for_a_dark_new_picture(tmp_path):
    cf.fit(cf.load_data(DEEP["10 bits"], VALUES), out=tmp_path / "run", method="conditional-vae", steps=2)
    found = cf.load(tmp_path / "run").counterfactual(np.full((24, 16), 200, "u2"), {}).images
    assert (found * 255).round().unique().tolist() == [50]


def test_bytes_of_0_and_1():
    data = cf.load_data(masks := (GREY > 127).astype("u1"), VALUES)
    assert data.train.images.unique().tolist() == [0, 255]
    assert torch.equal(data.preparation.batch_of(masks), data.preparation.batch_of(masks * 255))


def test_one_array_is_one_picture():
    preparation = cf.load_data(colour := GREY[..., None].repeat(3, 3), VALUES).preparation
    for picture in (colour[0], GREY[0], colour[0].transpose(2, 0, 1), [colour[0]]):
        assert torch.equal(preparation.batch_of(picture), preparation.batch_of(colour[:1]))


def test_four_channels_are_opacity_only_if_they_look_it(tmp_path):
    rng = np.random.default_rng(0)
    opaque = np.concatenate(
        [colours := rng.integers(256, size=(40, 3, 8, 8), dtype="u1"), np.full((40, 1, 8, 8), 255, "u1")], 1
    )
    assert cf.load_data(opaque, VALUES).image_shape == (3, 8, 8)
    data = cf.load_data(bands := np.concatenate([colours, colours[:, :1, ::-1]], 1), VALUES)
    assert {x.numpy().tobytes() for x in everything(data)[0]} == {x.tobytes() for x in bands}
    assert cf.fit(data, out=tmp_path / "run", graph=[], steps=2).reconstruct(bands).shape == bands.shape


def test_one_odd_picture_does_not_set_the_size(tmp_path):
    pictures = [np.full((41, 400) if i < 2 else (300 + i, 300 + i), i, "u1") for i in range(40)]
    assert cf.load_data(tmp_path, written(tmp_path, pictures)).image_shape == (1, 128, 128)


def test_only_celeba_is_cut_to_the_face(tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(40, 218, 178), dtype="u1")
    table = written(tmp_path, pictures, ".png")
    others, faces = (
        cf.load_data(tmp_path, x) for x in (table, table.rename(columns={"cause": "Male", "other": "Bald"}))
    )
    assert (others.image_shape, faces.image_shape) == ((1, 128, 105), (1, 128, 128))
    assert (cf.load_data(tmp_path, table, size=(1, 64, 64)).preparation.batch_of(pictures[0])[..., 0] == 255).all()
    assert any(torch.equal(x, faces.preparation.batch_of(tmp_path / "0.png")[0]) for x in everything(faces)[0])


def in_hdf5(path):
    with pytest.importorskip("h5py").File(path / "set.h5", "w") as file:
        file["images"], file["labels"] = GREY[..., None], VALUES.to_numpy()
    return path / "set.h5", None, list(VALUES)


def in_npz(path):
    np.savez(path / "set.npz", x_train=GREY[:30], x_test=GREY[30:], y_train=VALUES[:30], y_test=VALUES[30:], notes={})
    return path / "set.npz", None, list(VALUES)


def in_npy(path):
    np.save(path / "images.npy", GREY)
    VALUES.to_csv(path / "labels.csv", index=False)
    return (path / "images.npy",)


def in_npy_files(path):
    for i, picture in enumerate(GREY):
        np.save(path / f"{i}.npy", picture)
    return path, VALUES.assign(file=[f"{i}.npy" for i in range(40)])


def in_parquet(path):
    files = [{"bytes": (path / name).read_bytes(), "path": name} for name in written(path, GREY, ".png")["file"]]
    VALUES.assign(image=pd.Series(files)).to_parquet(path / "train.parquet")
    return (path / "train.parquet",)


@pytest.mark.parametrize(
    "arguments",
    [
        in_hdf5,
        in_npz,
        in_npy,
        in_npy_files,
        in_parquet,
        lambda path: (path, written(path, GREY, ".pgm")),
        lambda path: (path, written(path, GREY, ".tga")),
        lambda _: ([*GREY], VALUES),
        lambda _: (
            [{"image": Image.fromarray(x), **row} for x, row in zip(GREY, VALUES.to_dict("records"), strict=True)],
        ),
        lambda _: ([(torch.tensor(x)[None], row) for x, row in zip(GREY, VALUES.to_dict("records"), strict=True)],),
    ],
)
def test_each_source(tmp_path, arguments):
    data = cf.load_data(*arguments(tmp_path))
    assert (data.concepts, len(everything(data)[0])) == (list(VALUES), 40)
    assert_labels_match_pictures(data)
