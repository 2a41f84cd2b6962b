"""Each picture gets its own labels, or the sheet is refused by name."""

import numpy as np
import pandas as pd
import pytest
import torch

import cvae_fast as cf
from tests.samples import assert_labels_match_pictures, bar_values, draw_bars, everything, write_pictures

VALUES = bar_values(40)


@pytest.fixture
def table(tmp_path):
    return write_pictures(tmp_path / "photos", VALUES, lambda i: f"{i + 1:04}.png")


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "sheet.csv").write_text(text if isinstance(text, str) else text.to_csv(index=False))
        return cf.load_data(tmp_path / "photos", tmp_path / "sheet.csv", **options)

    return load


def numbered(table, header="No", id_header="file"):
    shuffled = table.assign(file=table["file"].str[:4]).sort_values("cause").rename(columns={"file": id_header})
    shuffled.insert(0, header, range(1, 41))
    return shuffled


@pytest.mark.parametrize(
    "change",
    [
        numbered,
        lambda t: numbered(t, "", "specimen"),
        lambda t: t.assign(file=t["file"].str.replace(".png", ".jpg")),
        lambda t: t.assign(file="C:\\old\\" + t["file"]),
        lambda t: t.assign(id=range(900, 860, -1), caption=[f"picture of {i} things" for i in range(40)]),
        lambda t: t.to_csv(),
        lambda t: t.assign(**{"": ["check", *[""] * 7] * 5}),
        lambda t: t.assign(note=["check", ""] * 20).to_csv(index=False).replace(",note", ""),
        lambda t: t.to_csv(index=False).replace("file,", ""),
        lambda t: t.to_csv(index_label=False),
        lambda t: pd.concat([t, t.assign(file="absent" + t["file"], cause="broken")]),
    ],
)
def test_only_the_concepts_are_read_and_from_the_right_row(load, table, change):
    data = load(change(table))
    assert data.concepts == list(VALUES)
    assert not everything(data)[1].isnan().any()
    assert_labels_match_pictures(data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: numbered(t, "id", "specimen").astype({"specimen": int}),
            "'id' and 'specimen' could each name the images",
        ),
        (lambda t: t.assign(file=range(40)), "there is no image '0'"),
        (lambda t: t.assign(x=["987", "2.194"] * 20), "the point in '2.194' may mark decimals or thousands"),
        (lambda t: t.assign(x=["1", "2", "none", "1"] * 10), "line 4: 'none' is not a number"),
        (lambda t: t.assign(x=[3.5, 1, -999, 7] * 10), "line 4: -999 looks like a mark for an unknown value"),
        (lambda t: t.assign(x=[f"{i} cm" for i in range(40)]), "'0 cm' is not a number"),
        (lambda t: t.assign(x=["ball", "Ball", "box", "box"] * 10), "both 'Ball' and 'ball'"),
        (
            lambda t: t.assign(x=["ok"] * 9 + ["Q"] + ["ok"] * 30).to_csv(index=False).replace("Q", '"big'),
            "line 11 opens a quote",
        ),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(load, table, change, message):
    with pytest.raises(cf.InputError, match=message):
        load(change(table))


def test_a_given_kind_settles_it(load, table):
    data = load(
        table.assign(a=[3.5, 1, -999, 7] * 10, b=["1", "2", "none", "*"] * 10),
        kinds={"a": "continuous", "b": "categorical"},
    )
    labels = everything(data)[1]
    assert (data.levels, labels[:, 3].min(), labels[:, 4].isnan().sum()) == ({"b": ["1", "2", "none"]}, -999, 10)


def test_another_folders_rows_label_nothing_here(tmp_path):
    own = write_pictures(tmp_path, VALUES, "train/{}.png".format)
    others = write_pictures(tmp_path, bar_values(40, seed=1), "test/{}.png".format)
    assert_labels_match_pictures(cf.load_data(tmp_path / "train", pd.concat([others, own])))
    with pytest.raises(cf.InputError, match="no column of the labels names the images"):
        cf.load_data(tmp_path / "train", others)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("labels.csv", lambda t, path: t.to_csv(path, index=False, encoding="cp1252", sep=";", decimal=",")),
        ("labels.tsv", lambda t, path: t.to_csv(path, index=False, encoding="utf-16", sep="\t")),
        ("labels.xlsx", lambda t, path: t.to_excel(path, index=False, startrow=2, startcol=1)),
        ("metadata.csv", lambda t, path: t.to_csv(path, index=False)),
        ("metadata.jsonl", lambda t, path: t.assign(boxes=[[1, 2]] * 20).to_json(path, orient="records", lines=True)),
        ("metadata.parquet", lambda t, path: t.to_parquet(path)),
    ],
)
def test_a_sheet_in_each_format_and_each_part(tmp_path, name, write):
    for part, values in (("train", VALUES[:20]), ("test", VALUES[20:])):
        table = write_pictures(tmp_path / part, values).rename(columns={"file": "file_name"})
        write(table.assign(größe=["groß", "klein"] * 10), tmp_path / part / name)
    data = cf.load_data(tmp_path)
    assert (data.concepts, data.levels, len(data.test)) == ([*VALUES, "größe"], {"größe": ["groß", "klein"]}, 20)
    assert_labels_match_pictures(data)


def test_a_folder_for_each_class(tmp_path):
    write_pictures(tmp_path, VALUES, lambda i: f"{('train', 'test')[i >= 30]}/{('car', 'train')[i % 2]}/{i:02}.png")
    data = cf.load_data(tmp_path)
    assert data.levels == {"label": ["car", "train"]}
    assert data.test.labels.flatten().tolist() == [0] * 5 + [1] * 5


def test_unix_times_keep_their_seconds():
    values = bar_values(300)
    times = values.assign(cause=1.7e9 + 10 * values["cause"])
    data = cf.load_data(draw_bars(values), times)
    assert set(everything(data)[1][:, 0].tolist()) == set(times["cause"])
    model = cf.fit(data, graph=[], steps=100)
    assert (model.encode(data.test.images) - data.test.labels)[:, 0].abs().mean() < 5
    assert model.counterfactual(data.test.images, {"cause": 1.7e9 + 51}).values[0, 0].item() == 1.7e9 + 51
    assert cf.load_data(draw_bars(values), values).train.labels.dtype == torch.float32
    assert np.isfinite(cf.evaluate(model, data)["mic"])
