"""The default run on a few rows a class, against logistic regression on frozen embeddings of the same rows."""

import argparse
import contextlib
import io
import tempfile
import time

import datasets
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from transformers import AutoModel, AutoTokenizer

from maxpoolbert import train
from maxpoolbert.data.columns import ColumnChoice
from maxpoolbert.data.own import load_own
from maxpoolbert.data.splitting import subsample
from maxpoolbert.data.task import Split
from maxpoolbert.problems import Problem
from maxpoolbert.training.options import DEFAULT_BACKBONE


def single_label_rows(split: Split) -> Split:
    assert split.labels is not None
    if split.labels.ndim == 1:
        return split
    single = split.take(np.flatnonzero(split.labels.sum(1) == 1).tolist())
    return Split(single.texts, np.asarray(single.labels).argmax(1), single.lines, single.source)


@torch.inference_mode()
def embed(backbone: str, split: Split) -> np.ndarray:
    """The mean of the last layer, at unit length."""
    model, tokenizer = AutoModel.from_pretrained(backbone), AutoTokenizer.from_pretrained(backbone)
    order, vectors = np.argsort([len(text) for (text,) in split.texts]), []
    for batch in np.array_split(order, len(order) // 64 + 1):
        texts = [split.texts[index][0] for index in batch]
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        vectors.append((model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(vectors)).numpy()[order.argsort()]


def frozen_accuracy(backbone: str, rows: Split, test_vectors: np.ndarray, test: Split) -> float:
    """The penalty is chosen by cross-validation on the training rows."""
    penalties = {"alpha": [1, 0.1, 0.01]}
    search = GridSearchCV(LogisticRegression(max_iter=500), penalties, cv=4).fit(embed(backbone, rows), rows.labels)
    return search.score(test_vectors, test.labels)


def our_accuracy(backbone: str, rows: Split, test: Split, names: list[str], seed: int) -> float:
    def table(split: Split) -> datasets.Dataset:
        labels = [names[index] for index in np.asarray(split.labels)]
        return datasets.Dataset.from_dict({"text": [text for (text,) in split.texts], "label": labels})

    flags = {"model_name_or_path": backbone, "seed": seed, "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return train(table(rows), test=table(test), output_dir=folder, **flags).scores["predict_accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.few_shot", description=__doc__)
    parser.add_argument("train_file", help="Of a multi-label file, the rows with one label are used.")
    parser.add_argument("test_file")
    parser.add_argument("--rows_a_class", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--model", default=DEFAULT_BACKBONE)
    settings = parser.parse_args()
    task = load_own({"train": settings.train_file, "test": settings.test_file}, ColumnChoice())
    assert task.train is not None
    pool, test = single_label_rows(task.train), single_label_rows(task.test[""])
    test_vectors = embed(settings.model, test)
    print("| Rows a class | Frozen embeddings (each seed) | Ours (each seed) | Our seconds a run |\n|---|---|---|---|")
    for count in settings.rows_a_class:
        frozen, ours, seconds = [], [], 0.0
        for seed in range(1, settings.seeds + 1):
            rows = subsample(pool, Problem.SINGLE_LABEL, count, per_class=True, seed=seed)
            frozen.append(frozen_accuracy(settings.model, rows, test_vectors, test))
            started = time.monotonic()
            ours.append(our_accuracy(settings.model, rows, test, task.label_names, seed))
            seconds += (time.monotonic() - started) / settings.seeds
        cells = [
            f"{100 * np.mean(side):.1f} ({', '.join(f'{100 * one:.1f}' for one in side)})" for side in (frozen, ours)
        ]
        print(f"| {count} | {' | '.join(cells)} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
