"""The model card. It is pushed, so it holds no row of the data and no local path."""

import json
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import EvalResult, ModelCardData

from maxpoolbert import __version__
from maxpoolbert.data.task import Task
from maxpoolbert.metrics import metric_names

_SETS = {
    ("eval", ""): "validation",
    ("eval", "_mm"): "validation_mismatched",
    ("predict", ""): "test",
}


def hub_name(name_or_path: str | None) -> str | None:
    return None if name_or_path is None or Path(name_or_path).exists() else name_or_path


def headline_scores(task: Task, scores: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """The task's own metrics, by the set that they were measured on."""
    by_set = {
        name: {metric: scores[key] for metric in metric_names(task) if (key := f"{prefix}_{metric}{suffix}") in scores}
        for (prefix, suffix), name in _SETS.items()
    }
    return {name: values for name, values in by_set.items() if values}


def write_card(
    path: Path,
    *,
    name: str,
    task: Task,
    backbone: str,
    settings: Mapping[str, Any],
    scores: Mapping[str, float],
    caveats: list[str],
) -> None:
    """`name` is what the usage snippet loads: the output folder. A push puts the repository's name in its place."""
    dataset, results = hub_name(task.hub_dataset), headline_scores(task, scores)
    evaluations = [
        EvalResult(
            task_type="text-classification",
            dataset_type=dataset or "custom",
            dataset_name=f"GLUE {task.name}" if task.glue_name else dataset or "Custom data",
            dataset_config=task.glue_name,
            dataset_split="validation_matched" if task.glue_name == "mnli" and split == "validation" else split,
            metric_type=metric,
            metric_value=round(value, 4),
        )
        for split, values in results.items()
        for metric, value in values.items()
    ]
    title = f"MaxPoolBERT {settings['head']}" + (f" on {task.name}" if task.glue_name else "")
    data = ModelCardData(
        base_model=hub_name(backbone),
        datasets=[dataset] if dataset else None,
        eval_results=evaluations or None,
        library_name="transformers",
        model_name=title if evaluations else None,
        pipeline_tag="text-classification",
        tags=["maxpoolbert", "custom_code"],
    )
    libraries = ["transformers", "torch", "accelerate", *(["peft"] if "lora_rank" in settings else [])]
    versions = {"maxpoolbert": __version__, "Python": platform.python_version()}
    template = jinja2.Template(Path(__file__).with_name("card.md.jinja").read_text("utf-8"), trim_blocks=True)
    text = template.render(
        metadata=data.to_yaml(),
        title=title,
        name=json.dumps(name),
        task=task,
        dataset=dataset,
        backbone=hub_name(backbone),
        # One line of JSON in a code block: whatever the names hold, they stay text.
        labels=json.dumps(task.label_names, ensure_ascii=False),
        cuts=settings["max_seq_length"] != "none",
        results=results,
        caveats=caveats,
        settings=settings,
        versions=versions | {library: metadata.version(library) for library in libraries},
    )
    path.write_text(text + "\n", encoding="utf-8")
