"""A whole process with equal settings: start-up, tokenising, training, scoring and saving."""

import json
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.turns import print_table, time_command
from benchmarks.workload import Workload
from maxpoolbert.forward import best_device
from maxpoolbert.training.arguments import has_native_bf16
from maxpoolbert.training.folder import RESULTS_FILE

_HERE = Path(__file__).parent
_STANDARD_RATE = {"learning_rate": 2e-5}


def measure(workload: Workload, settings: Namespace) -> None:
    splits = {"train": workload.train.head(settings.max_train_samples), "validation": workload.task.validation[""]}
    job: dict[str, Any] = {
        name: {"texts": split.texts, "label": np.asarray(split.labels).tolist()} for name, split in splits.items()
    }
    job |= {"model": workload.model, "num_labels": len(workload.task.label_names)}
    job |= {"length": settings.max_seq_length, "use_lora": settings.use_lora}
    on_cpu = best_device().type == "cpu"
    native = has_native_bf16(use_cpu=on_cpu)
    with tempfile.TemporaryDirectory() as folder:
        equal = {"num_train_epochs": settings.epochs, "per_device_train_batch_size": settings.batch_size}
        equal |= {"eval_strategy": "no"}
        ours = equal | workload.data_flags | {"model_name_or_path": workload.model, "recipe": "standard"}
        ours |= {name: getattr(settings, name) for name in ("max_seq_length", "max_train_samples", "use_lora")}
        ours |= {"overwrite_output_dir": True}
        tuned = {"train_sampling_strategy": "group_by_length", "bf16": native}
        commands = {}
        # On a GPU, even a user who tunes nothing turns bf16 on.
        contenders: dict[str, Any] = {"stock": {"bf16": native and not on_cpu}, "tuned stock": tuned}
        contenders |= {"ours, float32": {"bf16": False}, "ours": {}} if native and on_cpu else {"ours": {}}
        if settings.auto_epochs:
            auto = {"recipe": "auto", "num_train_epochs": settings.auto_epochs}
            contenders = {"tuned stock": tuned, f"ours, auto for {settings.auto_epochs:g} epochs": auto}
        for name, changes in contenders.items():
            flags = Path(folder, f"{name}.json")
            changes = changes | {"output_dir": str(Path(folder, name))}
            is_ours = name.startswith("ours")
            theirs = job | {"arguments": equal | _STANDARD_RATE | changes, "cudnn_attention": name != "tuned stock"}
            flags.write_text(json.dumps(ours | changes if is_ours else theirs))
            commands[name] = [_HERE.parent / "run_glue.py" if is_ours else _HERE / "stock_train.py", flags]
        runs = [{name: time_command(command) for name, command in commands.items()} for _ in range(settings.rounds)]
        results = {name: json.loads(Path(folder, name, RESULTS_FILE).read_bytes()) for name in commands}
    title = f"Whole run: {workload.title}, {len(splits['train']):,} rows, {settings.epochs:g} epochs"
    print_table(
        title + (", LoRA" if settings.use_lora else ""),
        {name: [run[name][0] for run in runs] for name in commands},
        {
            "seconds in Trainer's loop, last round": {
                name: f"{results[name]['train_runtime']:.1f}" for name in commands
            },
            "peak MB": {name: f"{max(run[name][1] for run in runs) / 1e6:,.0f}" for name in commands},
        },
    )
