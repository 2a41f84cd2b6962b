"""CelebA's real attribute table, with drawn faces in place of its photographs."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import cvae_fast as cf
from cvae_fast.data.tables import read_table
from tests.samples import command

SMILE = ["Male", "Smiling", "Narrow_Eyes", "Mouth_Slightly_Open"]
GRAPH = "Male:Narrow_Eyes,Smiling:Narrow_Eyes,Smiling:Mouth_Slightly_Open,Mouth_Slightly_Open:Narrow_Eyes"


def face(number, male, smiling, narrow_eyes, mouth_open):
    """Its ground and skin depend on `number` alone. The red margin lies outside the usual crop."""
    rng, picture = np.random.default_rng(number), Image.new("RGB", (178, 218), "red")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((10, 30, 168, 188), (0, *rng.integers(90, 200, 2).tolist()))
    draw.rounded_rectangle((28, 38, 150, 90 if male else 180), 25, (50, 30, 10))
    draw.ellipse((42, 52, 136, 182), tuple((rng.uniform(0.7, 1) * np.array([240, 200, 170])).astype(int).tolist()))
    for x in (70, 108):
        draw.ellipse((x - 12, 98 - (2 if narrow_eyes else 12), x + 12, 98 + (2 if narrow_eyes else 12)), "black")
    draw.line([(56, 122 if smiling else 146), (76, 146), (102, 146), (122, 122 if smiling else 146)], "maroon", 9)
    if mouth_open:
        draw.ellipse((74, 146, 104, 170), "black")
    return picture


@pytest.fixture(scope="module")
def celeba(outside_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("celeba")
    table = read_table(shutil.copy(outside_data / "celeba" / "list_attr_celeba.txt", folder / "list_attr_celeba.txt"))
    (folder / "img_align_celeba").mkdir()
    for i, (name, row) in enumerate(zip(table.iloc[:, 0], table[SMILE].to_numpy() == "1", strict=True)):
        face(i, *row).save(folder / "img_align_celeba" / name)
    (folder / "list_eval_partition.txt").write_text("".join(f"{x} {i % 3}\n" for i, x in enumerate(table.iloc[:, 0])))
    return folder / "img_align_celeba", folder / "list_attr_celeba.txt"


def test_the_partition_and_the_crop(celeba):
    data = cf.load_data(*celeba, SMILE, size=16)
    assert (len(data.train), len(data.validation), len(data.test), data.image_shape) == (274, 274, 273, (3, 16, 16))
    assert data.train.images[:, 0, [0, -1], [0, -1]].max() < 80


def test_the_smile_experiment(celeba, tmp_path):
    options = "--concepts", ",".join(SMILE), "--graph", GRAPH, "--size", 16, "--steps", 500
    assert command("train", celeba[0], "--labels", celeba[1], *options, "--out", tmp_path / "run") is None
    model, faces = cf.load(tmp_path / "run"), [face(1000 + i, i % 2, True, False, True) for i in range(20)]
    assert (model.encode(faces)[:, 1:].sign() == torch.tensor([1, -1, 1])).all()
    closed = [face(1000 + i, i % 2, True, False, False) for i in range(20)]
    result = model.counterfactual(faces, {"Mouth_Slightly_Open": -1, "Narrow_Eyes": -1}).images
    given, truth = (model.counterfactual(pictures, {}).images for pictures in (faces, closed))
    assert cf.metrics.error_ratio(result, truth, given) < 0.3
