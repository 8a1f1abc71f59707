"""Users' own tables: columns, kinds of label, splits, and what is reported."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
import toy_data
from hypothesis import given, settings
from hypothesis import strategies as st

import maxpoolbert
from maxpoolbert import UserError
from maxpoolbert.data.columns import ColumnChoice
from maxpoolbert.data.labels import MAX_CLASSES
from maxpoolbert.data.own import load_own
from maxpoolbert.data.splitting import cut_validation, text_key
from maxpoolbert.data.task import Split
from maxpoolbert.problems import Problem

TEXTS = [row["text"] for row in toy_data.reviews(60)]


def load(columns, *, problem=None, **choice):
    count = min(map(len, columns.values()))
    table = pd.DataFrame({name: values[:count] for name, values in columns.items()})
    return load_own({"train": table}, ColumnChoice(**choice), problem=problem)


def load_labels(labels, **options):
    return load({"text": TEXTS, "label": labels}, **options)


@pytest.mark.parametrize(
    ("columns", "texts", "label"),
    [
        (["id", "Text ", "Category"], ["Text"], "Category"),
        (["ticket_id", "message", "team"], ["message"], "team"),
        (["idx", "sentence1", "sentence2", "label"], ["sentence1", "sentence2"], "label"),
        (["hypothesis", "premise", "label"], ["premise", "hypothesis"], "label"),
        (["message", "priority", "intent"], ["message"], "intent"),
        (["text", "category_id", "channel"], ["text"], "category_id"),
        (["text", "category_id", "category"], ["text"], "category"),
        (["reference", "message", "label"], ["message"], "label"),
    ],
)
def test_columns_are_inferred(columns, texts, label):
    def values(name):
        if name.strip() in texts:
            return TEXTS
        return [f"R-{row}" for row in range(60)] if name in ("id", "idx", "ticket_id", "reference") else ["a", "b"] * 30

    task = load({name: values(name) for name in columns})
    assert (task.text_columns, task.label_column) == (texts, label)


@pytest.mark.parametrize(
    ("columns", "choice", "message"),
    [
        ({"title": TEXTS, "body": TEXTS, "label": "ab" * 30}, {}, "'title', 'body'. Set --text_column"),
        ({"text": TEXTS, "topic": "ab" * 30, "sentiment": "ab" * 30}, {}, "'topic', 'sentiment'. Set --label_column"),
        ({"text": TEXTS}, {}, "Set --label_column"),
        ({"text": TEXTS, "label": "ab" * 30}, {"label": "team"}, "no column 'team'. Set --label_column"),
        ({"text": TEXTS, "label": "ab" * 30}, {"label": "text", "text": "text"}, "different columns"),
        ({"text": TEXTS, "label": "a" * 60}, {}, "needs two classes"),
        ({"text": TEXTS, "label": [""] * 60}, {}, "both a text and a label"),
        ({"text": TEXTS, "label": TEXTS}, {}, "60 different labels"),
    ],
)
def test_doubt_names_the_flag(columns, choice, message):
    with pytest.raises(UserError, match=message):
        load({name: list(values) for name, values in columns.items()}, **choice)


@pytest.mark.parametrize(
    ("cells", "names", "labels"),
    [
        (["Spam", " spam", "ham", "Spam "], ["ham", "Spam"], [1, 1, 0, 1]),
        (["007", "7", "NA", "null", "None"], ["7", "007", "NA", "None", "null"], [1, 0, 2, 4, 3]),
        (["10", "2", "2.0", "1"], ["1", "2", "10"], [2, 1, 1, 0]),
        (["Late, damaged", "Lost", "Wrong size"], ["Late, damaged", "Lost", "Wrong size"], [0, 1, 2]),
        (["[Bug]", "[Feature request]", "other"], ["[Bug]", "[Feature request]", "other"], [0, 1, 2]),
        ([[0, 0, 1], [1, 0, 0], [0, 1, 0]], ["0", "1", "2"], [2, 0, 1]),
        (["bill|fee", "bill|refund", "other"], ["bill|fee", "bill|refund", "other"], [0, 1, 2]),
    ],
)
def test_single_labels(cells, names, labels):
    task = load_labels(cells)
    assert (task.problem, task.label_names, task.train.labels.tolist()) == (Problem.SINGLE_LABEL, names, labels)


@pytest.mark.parametrize(
    "cells",
    [
        [["a", "b"], ["A"], ["b"]],
        ["a|b", "A", "b"],
        [[1, 1], [1, 0], [0, 1]],
        ["[1.0, 1.0]", "[1.0, 0.0]", "[0.0, 1.0]"],
        ["[3, 7]", "[3]", "[7]"],
        ["a; b", "a", "b"],
        ["b,a", "a", "b"],
        ["['a', 'b']", "['a']", '["b"]'],
    ],
)
def test_multi_labels(cells):
    task = load_labels(cells)
    assert task.problem is Problem.MULTI_LABEL
    assert task.train.labels.tolist() == [[1, 1], [1, 0], [0, 1]]


def test_one_column_for_each_label():
    task = load({"text": TEXTS, "rude": [1, 0, 0], "spam": [1, 1, 0]}, label="rude,spam")
    assert (task.label_names, task.train.labels.tolist()) == (["rude", "spam"], [[1, 1], [0, 1], [0, 0]])


@pytest.mark.parametrize("mark", [".", ","])
def test_scores_stored_as_text_are_regression(mark):
    task = load_labels([f"{value / 5:.3f}".replace(".", mark) for value in range(26)])
    assert task.problem is Problem.REGRESSION
    assert task.train.labels.tolist() == pytest.approx([value / 5 for value in range(26)])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([str(value) for value in range(26)], "--problem_type to single_label or regression"),
        (["0.5", "1", "1.5"], "--problem_type to single_label or regression"),
        ([f"{value},250" for value in range(1, 20)], "decimals or thousands"),
        ([*(f"{value}.5" for value in range(20)), "n/a"], "line 21: 'n/a' is not a usable number"),
        (["Yes", "No", "Yes, partly", "No, partly"], "single_label or multi_label"),
        (["a|b", "b|c", "a|c"], "single_label or multi_label"),
        ([*map(str, range(13)), "2,3", "4,12"], "multi_label or regression"),
        (["a;b", "a", "b", "c;d", "e;f"], "--problem_type to single_label or multi_label"),
    ],
)
def test_unclear_labels_are_not_guessed(cells, message):
    with pytest.raises(UserError, match=message):
        load_labels(cells)


def test_problem_type_settles_the_doubt():
    cells = [str(value) for value in range(26)]
    assert len(load_labels(cells, problem=Problem.SINGLE_LABEL).label_names) == 26
    assert load_labels(cells, problem=Problem.REGRESSION).train.labels.tolist() == list(range(26))


def test_too_many_classes_are_refused():
    labels = [f"class {index}" for index in range(MAX_CLASSES + 1)] * 2
    with pytest.raises(UserError, match="limit is 5,000"):
        load({"text": ["a"] * len(labels), "label": labels})


def test_skipped_rows_conflicts_and_overlap_are_reported_by_line(tmp_path):
    (tmp_path / "train.csv").write_text("text,label\ngood,a\n,a\nbad,\nGood ,b\nnull,b\n007,a\n")
    (tmp_path / "dev.csv").write_text("LABEL;Text\nA;fine\nb;NULL\nc;dull\n")
    task = load_own({"train": tmp_path / "train.csv", "validation": tmp_path / "dev.csv"}, ColumnChoice())
    assert task.train.texts == [("good",), ("Good",), ("null",), ("007",)]
    assert task.validation[""].labels.tolist() == [0, 1, 2]
    assert [note.replace(f"{tmp_path}/", "") for note in task.notes] == [
        "train.csv: 1 row with no text left out (line 3).",
        "train.csv: 1 row with no label left out (line 4).",
        "No training row has these labels, so they cannot be learned: 'c'.",
        "train.csv: 2 rows repeat a text with different labels (lines 2, 5).",
        "dev.csv: 1 row also in the training set, flattering the score (line 3).",
    ]


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(st.integers(0, 60), st.integers(0, 6)), min_size=1, max_size=120),
    problem=st.sampled_from(Problem),
)
def test_a_split_keeps_every_row_every_class_and_copies_together(rows, problem):
    texts = [(f"text {text}".upper() if index % 2 else f"text  {text}",) for index, (text, _) in enumerate(rows)]
    labels = np.array([label for _, label in rows])
    labels = np.eye(7)[labels] if problem is Problem.MULTI_LABEL else labels
    whole = Split(texts, labels, list(range(len(rows))), "rows")
    train, held = cut_validation(whole, problem, share=None, seed=1)
    assert sorted(train.lines + held.lines) == whole.lines
    assert not set(map(text_key, train.texts)) & set(map(text_key, held.texts))
    assert problem is Problem.REGRESSION or np.array_equal(np.unique(train.labels, axis=0), np.unique(labels, axis=0))
    assert cut_validation(whole, problem, share=None, seed=1)[1].lines == held.lines


def test_a_split_is_stratified_and_seeded():
    labels = np.repeat([0, 1, 2, 3], [2000, 900, 99, 1])
    whole = Split([(str(row),) for row in range(3000)], labels, list(range(3000)), "rows")
    first, second = (cut_validation(whole, Problem.SINGLE_LABEL, share=None, seed=seed)[1] for seed in (1, 2))
    assert np.bincount(first.labels).tolist() == [200, 90, 10]
    assert first.lines != second.lines


def test_every_saved_form_trains_the_same_model(train, tmp_path):
    rows = toy_data.reviews(40)
    rows[0]["text"], rows[1]["text"], rows[2]["text"] = "007", "null", "a café,\nvery good"
    frame = pd.DataFrame(rows)
    messy = [{"Text ": f" {row['text']}".replace("\n", "\r\n"), "LABEL": f"{row['label']} "} for row in rows]
    messy[5]["LABEL"] = messy[5]["LABEL"].upper()
    titled = toy_data.write_csv(tmp_path / "titled.csv", messy, delimiter=";", encoding="cp1252")
    titled.write_bytes(b"Reviews, March\r\n\r\n" + titled.read_bytes() + b";\r\n")
    frame.to_excel(tmp_path / "rows.xlsx", index=False)
    sources = [
        toy_data.write_csv(tmp_path / "clean.csv", rows),
        toy_data.write_csv(tmp_path / "excel.txt", rows, delimiter="\t", encoding="utf-16"),
        titled,
        tmp_path / "rows.xlsx",
        frame,
        datasets.Dataset.from_list(rows),
    ]
    folders = [train(source, max_steps=2, output_dir=tmp_path / str(i)).output_dir for i, source in enumerate(sources)]
    assert len({(folder / "model.safetensors").read_bytes() for folder in folders}) == 1
    answers = [
        [(row["prediction"], row["confidence"]) for row in maxpoolbert.predict(folder, source)]
        for folder, source in zip(folders, sources, strict=True)
    ]
    assert all(answer == answers[0] for answer in answers)


def test_regression_reaches_targets_far_from_zero_or_from_an_earlier_models(train, tmp_path):
    rows = [{"text": row["text"], "price": 9e4 + 1e4 * (i % 2) + i / 7} for i, row in enumerate(toy_data.reviews(120))]
    earlier = train(pd.DataFrame(rows).assign(price=np.linspace(0, 5, 120)), output_dir=tmp_path / "earlier")
    result = train(pd.DataFrame(rows), model_name_or_path=earlier.output_dir, use_lora=True, max_steps=-1)
    assert result.scores["eval_mse"] < 2500**2
    assert maxpoolbert.predict(result.output_dir, ["a good great fine film"])[0]["prediction"] == pytest.approx(
        1e5, 0.05
    )


def test_multi_label_trains_and_stores_its_thresholds(train):
    rows = [{**row, "label": [row["label"], *["film"] * ("film" in row["text"])]} for row in toy_data.reviews(200)]
    result = train(pd.DataFrame(rows))
    assert result.scores["eval_micro_f1"] > 0.85
    assert len(json.loads((result.output_dir / "config.json").read_text())["label_thresholds"]) == 3
    assert "thresholds were fitted on the validation rows" in (result.output_dir / "README.md").read_text()


def test_the_end_of_a_long_text_is_read_unless_a_length_is_given(train, tmp_path):
    rows = pd.DataFrame([{**row, "text": "the plot " * 40 + row["text"] * 3} for row in toy_data.reviews(120)])
    assert train(rows, max_steps=-1).scores["eval_accuracy"] > 0.8
    assert train(rows, max_seq_length=64, output_dir=tmp_path / "cut").scores["eval_accuracy"] == 0.5


def test_two_rows_train_without_a_validation_split(train):
    assert "eval_accuracy" not in train(pd.DataFrame(toy_data.reviews(2))).scores


def test_a_finished_model_scores_a_file_with_some_of_its_labels(train, reviews, tmp_path):
    folder = train(reviews).output_dir
    positive = pd.DataFrame(toy_data.reviews(40, seed=3)[1::2])
    scored = train(validation=positive, model_name_or_path=folder, output_dir=tmp_path / "scores", do_eval=True)
    predictions = [row["prediction"] for row in maxpoolbert.predict(folder, positive)]
    assert scored.scores["eval_accuracy"] == predictions.count("positive") / 20 > 0.8


@pytest.mark.parametrize("placeholder", ["-1", "?", ""])
def test_placeholder_test_labels_are_not_classes(placeholder):
    rows = pd.DataFrame(toy_data.reviews(10))
    task = load_own({"train": rows, "test": rows.assign(label=placeholder)}, ColumnChoice())
    assert (task.label_names, task.test[""].labels, len(task.test[""])) == (["negative", "positive"], None, 10)


def test_an_unused_text_column_is_named():
    assert "'subject' is not used" in load({"text": TEXTS, "subject": TEXTS, "label": ["a", "b"] * 30}).notes[0]


def test_a_label_with_one_row_is_pointed_out(train, tmp_path, capsys):
    train(toy_data.write_csv(tmp_path / "slip.csv", [*toy_data.reviews(40), {"text": "so good", "label": "positve"}]))
    assert "'positve' (line 42, perhaps 'positive')" in capsys.readouterr().err


def test_files_that_name_their_texts_differently_are_told_to_agree(train, reviews, tmp_path):
    with pytest.raises(UserError, match="Use the same name in both"):
        train(reviews, test=toy_data.write_csv(tmp_path / "inbox.csv", [{"id": 1, "message": "so good"}]))
