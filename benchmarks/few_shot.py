"""The default run on a few rows a class, against logistic regression on frozen embeddings, and SetFit."""

import argparse
import contextlib
import sys
import tempfile
import time
from itertools import product
from typing import Any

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
from maxpoolbert.forward import best_device
from maxpoolbert.problems import Problem
from maxpoolbert.training.options import DEFAULT_BACKBONE

_SETFIT_STEPS = 2_000


def single_label_rows(split: Split) -> Split:
    assert split.labels is not None
    if split.labels.ndim == 1:
        return split
    single = split.take(np.flatnonzero(split.labels.sum(1) == 1).tolist())
    return Split(single.texts, np.asarray(single.labels).argmax(1), single.lines, single.source)


@torch.inference_mode()
def embed(backbone: str, split: Split) -> np.ndarray:
    """The mean of the last layer, at unit length."""
    model, tokenizer = AutoModel.from_pretrained(backbone).to(best_device()), AutoTokenizer.from_pretrained(backbone)
    order, vectors = np.argsort([len(text) for (text,) in split.texts]), []
    for batch in np.array_split(order, len(order) // 64 + 1):
        texts = [split.texts[index][0] for index in batch]
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(model.device)
        vectors.append((model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(vectors)).cpu().numpy()[order.argsort()]


def frozen_accuracy(backbone: str, rows: Split, test: Split, names: list[str], seed: int) -> float:
    """The penalty is chosen by cross-validation on the training rows."""
    penalties = {"alpha": [1, 0.1, 0.01]}
    search = GridSearchCV(LogisticRegression(max_iter=500), penalties, cv=4).fit(embed(backbone, rows), rows.labels)
    return search.score(embed(backbone, test), test.labels)


def as_table(split: Split, names: list[str]) -> datasets.Dataset:
    labels = [names[index] for index in np.asarray(split.labels)]
    return datasets.Dataset.from_dict({"text": [text for (text,) in split.texts], "label": labels})


def setfit_accuracy(backbone: str, rows: Split, test: Split, names: list[str], seed: int) -> float:
    """With its paper's 40 pairs a row. Its default, every pair, would take banking77 millions of steps."""
    import setfit

    with tempfile.TemporaryDirectory() as folder:
        steps = min(_SETFIT_STEPS, len(rows) * 40 // 16)
        arguments = setfit.TrainingArguments(folder, num_iterations=20, max_steps=steps, seed=seed, save_strategy="no")
        trainer = setfit.Trainer(setfit.SetFitModel.from_pretrained(backbone), arguments, as_table(rows, names))
        trainer.train()
    return float(np.mean(trainer.model.predict([text for (text,) in test.texts]) == np.array(names)[test.labels]))


def our_accuracy(backbone: str, rows: Split, test: Split, names: list[str], seed: int) -> float:
    flags: dict[str, Any] = {"model_name_or_path": backbone, "seed": seed, "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        result = train(as_table(rows, names), test=as_table(test, names), output_dir=folder, **flags)
    return result.scores["predict_accuracy"]


METHODS = {"frozen": frozen_accuracy, "setfit": setfit_accuracy, "ours": our_accuracy}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.few_shot", description=__doc__)
    parser.add_argument("train_file", help="Of a multi-label file, the rows with one label are used.")
    parser.add_argument("test_file")
    parser.add_argument("--rows_a_class", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--model", default=DEFAULT_BACKBONE)
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=list(METHODS), help="Install setfit for its rows."
    )
    settings = parser.parse_args()
    task = load_own({"train": settings.train_file, "test": settings.test_file}, ColumnChoice())
    assert task.train is not None
    pool, test = single_label_rows(task.train), single_label_rows(task.test[""])
    print("| Rows a class | Method | Accuracy (each seed) | Seconds a run, with scoring |\n|---|---|---|---|")
    for count, name in product(settings.rows_a_class, settings.methods):
        scores, started = [], time.monotonic()
        for seed in range(1, settings.seeds + 1):
            rows = subsample(pool, Problem.SINGLE_LABEL, count, per_class=True, seed=seed)
            with contextlib.redirect_stdout(sys.stderr):
                scores.append(100 * METHODS[name](settings.model, rows, test, task.label_names, seed))
        each, seconds = ", ".join(f"{score:.1f}" for score in scores), (time.monotonic() - started) / settings.seeds
        print(f"| {count} | {name} | {np.mean(scores):.1f} ({each}) | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
