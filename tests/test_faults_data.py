"""Odd data, from the file to the saved model and its predictions."""

import json

import pandas as pd
import pytest
import toy_data

from maxpoolbert import UserError, explain, predict, predict_to_file
from maxpoolbert.tables import open_table

LABELS = {"negative": "سيئ 👎🏽", "positive": "טוב 👨‍👩‍👧"}
ODD = ["🙂🇩🇪", "\u202bمرحبا بالعالم\u202c", "שלום\u200f", "nul\0byte", "\0", "half \ud83d"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"])
def test_an_empty_file_is_named(suffix, train, tmp_path):
    (tmp_path / f"rows.{suffix}").touch()
    with pytest.raises(UserError, match=f"rows.{suffix} is empty"):
        train(tmp_path / f"rows.{suffix}")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ("", {}, "no rows"),
        ("a good film,yes\n", {}, "needs two classes"),
        ("a good film,0.5\n", {"problem_type": "regression"}, "nothing to learn"),
        ("a good film,yes\n", {"problem_type": "multi_label"}, "nothing to learn"),
        ("a good film,a|b\nthe plot,b|a\n", {"problem_type": "multi_label"}, "nothing to learn"),
    ],
)
def test_no_row_one_row_or_one_class_is_refused(rows, flags, message, train, tmp_path):
    (tmp_path / "rows.csv").write_text(f"text,label\n{rows}")
    with pytest.raises(UserError, match=message):
        train(tmp_path / "rows.csv", **flags)


@pytest.mark.parametrize("problem_type", ["single_label", "multi_label", "regression"])
def test_one_row_is_enough_to_score_and_predict(problem_type, train):
    rows = pd.DataFrame(toy_data.reviews(8)).assign(label=[0, 1] * 4)
    result = train(rows, validation=rows[:1], test=rows[:1], problem_type=problem_type, max_steps=1)
    assert result.scores["eval_samples"] == result.scores["predict_samples"] == 1
    json.loads((result.output_dir / "all_results.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
def test_a_50_mb_cell_is_refused_with_its_line(suffix, train, tmp_path):
    path, cell = tmp_path / f"rows.{suffix}", "so good, " * 5_600_000
    record = f'{{"text": "{cell}", "label": "yes"}}'
    if suffix == "parquet":
        pd.DataFrame({"text": [cell], "label": ["yes"]}).to_parquet(path)
    else:
        path.write_text({"csv": f'text,label\n"{cell}",yes\n', "jsonl": record, "json": f"[{record}]"}[suffix])
    with pytest.raises(UserError, match=r"line \d.* 1,000,000 characters") as raised:
        train(path)
    assert len(str(raised.value)) < 400
    path.unlink()


def test_emoji_right_to_left_text_and_nul_reach_the_model_and_every_output(train, tmp_path):
    rows = [
        {"text": f"{row['text']} {ODD[index % len(ODD)]}", "label": LABELS[row["label"]]}
        for index, row in enumerate(toy_data.reviews(60))
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    folder = train(tmp_path / "rows.jsonl", output_dir=tmp_path / "模型 🙂").output_dir
    for name in ("README.md", "report.html"):
        assert all(label in (folder / name).read_text("utf-8") for label in LABELS.values())

    expected = predict(folder, ODD)
    assert [row["text"] for row in expected] == [*ODD[:-1], "half \ufffd"]
    assert {row["prediction"] for row in expected} <= {*LABELS.values()}
    for suffix in ("csv", "jsonl", "parquet", "xlsx"):
        predict_to_file(folder, ODD, tmp_path / f"answers.{suffix}")
        with open_table(tmp_path / f"answers.{suffix}") as table:
            nul = "\ufffd" if suffix == "csv" else "\0"
            assert [row.cells[:2] for row in table.rows] == [
                [row["text"].replace("\0", nul), row["prediction"]] for row in expected
            ]
    explanation = explain(folder, " ".join(["good", *ODD]))
    assert "🙂🇩🇪" in explanation.to_html().encode().decode()
    assert "\0" not in explanation.to_terminal().encode().decode()
