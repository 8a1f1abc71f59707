"""Every command on a small input and a ten times larger one, as whole processes. Python calls share their code."""

import tempfile
from argparse import Namespace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.turns import time_command
from benchmarks.workload import Workload
from maxpoolbert.tables import write_table

_ROWS, _WORDS = 500, 200


def _jobs(workload: Workload, folder: Path, factor: int) -> dict[str, list[Any]]:
    """Later jobs use what earlier ones wrote."""
    names = ("model", "rows.xlsx", "long.csv", "served", "grid")
    model, sheet, documents, export, grid = (folder / name for name in names)
    rows, length, texts = factor * _ROWS, factor * _WORDS, workload.train.texts
    write_table(sheet, workload.task.text_columns, islice(cycle(texts), rows))
    words = cycle(word for row in texts for word in row[0].split())
    long_rows = [[" ".join(islice(words, length)), *texts[0][1:]] for _ in range(20)]
    write_table(documents, workload.task.text_columns, long_rows)
    data = [part for name, value in workload.data_flags.items() for part in (f"--{name}", value)]
    one_epoch = [*data, "--model_name_or_path", workload.model, "--num_train_epochs", 1, "--max_eval_samples", 200]
    train = ["train", *one_epoch, "--max_train_samples", rows]
    compare = ["compare", *one_epoch, "--max_train_samples", 32, "--seeds", factor, "--output_dir", grid]
    scored = ["--validation_file" if word == "--train_file" else word for word in data]
    score = ["train", *scored, "--model_name_or_path", model, "--do_eval", "--max_eval_samples", rows // 2]
    return {
        f"train, {_ROWS} rows": [*train, "--output_dir", model],
        f"train with LoRA, {_ROWS} rows": [*train, "--use_lora", "--output_dir", folder / "lora"],
        f"score, {_ROWS // 2} rows": [*score, "--output_dir", folder / "scores"],
        f"predict, a sheet of {_ROWS} rows": ["predict", model, sheet, "--output", folder / "sorted.xlsx"],
        f"predict, 20 texts of {_WORDS} words": ["predict", model, documents],
        f"explain, {_WORDS} words": ["explain", model, *long_rows[0]],
        "export (one size)": ["export", model, "--output", export, "--int8"],
        f"predict from the export, {_ROWS} rows": ["predict", export, sheet],
        "refresh (one size)": ["refresh", model, "--trust_remote_code"],
        "compare, 2 tiny runs": compare,
        "compare, the same when finished": compare,
        "--help (one size)": ["train", "--help"],
    }


def measure(workload: Workload, settings: Namespace) -> None:
    cells: dict[str, list[str]] = {}
    for factor in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            for name, words in _jobs(workload, Path(folder), factor).items():
                seconds, peak = time_command(["-m", "maxpoolbert", *words])
                cells.setdefault(name, []).append(f"{seconds:.1f} s, {peak / 1e6:,.0f} MB")
    print(f"\n### Growth: {workload.title}\n\n| | small | ten times that |\n|---|---|---|")
    for name, both in cells.items():
        print(f"| {name} | {' | '.join(both)} |", flush=True)
