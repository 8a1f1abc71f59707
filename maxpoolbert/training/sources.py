"""Loads the task that the options name."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from maxpoolbert.data.columns import ColumnChoice
from maxpoolbert.data.glue import HUB_DATASET, glue_name, load_glue
from maxpoolbert.data.own import SAMPLE_FILE, hub_tables, load_own
from maxpoolbert.data.splitting import cut_validation
from maxpoolbert.data.task import Task
from maxpoolbert.errors import UserError
from maxpoolbert.problems import Problem
from maxpoolbert.tables import TableSource
from maxpoolbert.training.options import Options


def own_tables(options: Options, stages: set[str]) -> dict[str, TableSource] | None:
    """The tables for these stages, or None for a GLUE task."""
    files = {"train": options.train_file, "validation": options.validation_file, "test": options.test_file}
    tables: dict[str, TableSource] = {stage: file for stage, file in files.items() if file is not None}
    if options.dataset_name in ("glue", HUB_DATASET):
        options.task_name, options.dataset_name = options.task_name or options.dataset_config_name or "", None
    if sum([bool(tables), options.task_name is not None, options.dataset_name is not None]) > 1:
        raise UserError("Give one source of data: --task_name, --dataset_name, or your own files.")
    if options.task_name is not None:
        return None
    if options.data_dir is not None:
        raise UserError("--data_dir is a GLUE download, and needs --task_name. For your own data, use --train_file.")
    if options.dataset_name is not None:
        tables = hub_tables(options.dataset_name, options.dataset_config_name, options.hub_options())
    elif not tables and "train" in stages:
        tables = {"train": SAMPLE_FILE}
    needed = stages - {"validation"} if "train" in stages else stages
    if missing := sorted(needed - tables.keys()):
        raise UserError(f"There are no {missing[0]} rows. Give --{missing[0]}_file, or change the --do_* flags.")
    return {stage: table for stage, table in tables.items() if stage in stages}


def load_task(
    options: Options, stages: set[str], tables: Mapping[str, TableSource] | None, *, seed: int, scored: dict | None
) -> Task:
    """`scored` is the stored config of a model that is only evaluated, whose labels and columns then apply."""
    return cut_task(read_task(options, stages, tables, scored=scored), options, stages, seed=seed)


def read_task(
    options: Options, stages: set[str], tables: Mapping[str, TableSource] | None, *, scored: dict | None = None
) -> Task:
    """All the rows, as their sources have them. Nothing here depends on a seed."""
    if tables is None:
        name = glue_name(options.task_name or "")
        return load_glue(name, stages, data_dir=options.data_dir, hub_options=options.hub_options())
    task = _load_own(options, tables, scored or {})
    task.hub_dataset = options.dataset_name
    if tables.get("train") is SAMPLE_FILE:
        task.notes.insert(0, "No data was given, so this is the bundled sample: model-written and model-labelled.")
    return task


def cut_task(whole: Task, options: Options, stages: set[str], *, seed: int) -> Task:
    """The rows that one run uses. `whole` stays as it is, so that many runs can share it."""
    task = replace(whole, notes=list(whole.notes))
    if task.train and "validation" in stages and not task.validation:
        task.train, held = cut_validation(task.train, task.problem, share=options.validation_share, seed=seed)
        task.validation, task.validation_is_ours = {"": held} if held else {}, bool(held)
        if not held:
            task.notes.append("There are too few rows for a validation split, so the model is not scored.")
    task.is_subsampled = options.max_train_samples is not None
    task.train = task.train and task.train.head(options.max_train_samples)
    task.validation = {suffix: split.head(options.max_eval_samples) for suffix, split in task.validation.items()}
    task.test = {suffix: split.head(options.max_predict_samples) for suffix, split in task.test.items()}
    return task


def _load_own(options: Options, tables: Mapping[str, TableSource], scored: dict) -> Task:
    stored = dict(enumerate(scored.get("text_columns") or []))
    choice = ColumnChoice(
        options.text_column or stored.get(0), options.text_pair_column or stored.get(1), options.label_column
    )
    problem = Problem[options.problem_type.upper()] if options.problem_type else None
    if "id2label" not in scored:
        return load_own(tables, choice, problem=problem)
    names = [scored["id2label"][str(index)] for index in range(len(scored["id2label"]))]
    stored_problem = Problem(scored.get("problem_type") or Problem.SINGLE_LABEL)
    return load_own(tables, choice, problem=problem or stored_problem, label_names=names)


def describe(task: Task) -> str:
    """What was chosen, so that a wrong guess is seen before training."""
    kind = task.problem.name.lower().replace("_", "-")
    if task.problem is not Problem.REGRESSION:
        shown = ", ".join(name[:30] for name in task.label_names[:6]) + (", ..." if len(task.label_names) > 6 else "")
        kind += f", {len(task.label_names)} classes ({shown})"
    sizes = Counter({"training": len(task.train or ())})
    sizes.update(validation=sum(map(len, task.validation.values())), test=sum(map(len, task.test.values())))
    rows = ", ".join(f"{count:,} {stage}" for stage, count in sizes.items() if count)
    columns = f"text from {' and '.join(map(repr, task.text_columns))}, labels from {task.label_column!r}"
    return "\n".join([f"Data: {task.name}; {columns}; rows: {rows}", f"Task: {kind}", *task.notes])
