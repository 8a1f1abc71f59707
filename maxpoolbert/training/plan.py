"""Loads and checks everything that a run needs, and changes nothing on disk or on the Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainingArguments, set_seed

from maxpoolbert.console import is_first_process, say
from maxpoolbert.data.task import Split, Task
from maxpoolbert.errors import UserError
from maxpoolbert.tables import TableSource
from maxpoolbert.tokens import NO_LENGTH_LIMIT, TokenRow, tokenize
from maxpoolbert.training.arguments import training_arguments
from maxpoolbert.training.building import build_model, load_tokenizer, stored_config
from maxpoolbert.training.folder import PREDICTIONS_FILE, OutputFolder
from maxpoolbert.training.recipes import Recipe, choose_recipe
from maxpoolbert.training.request import Request
from maxpoolbert.training.settings import describe_settings
from maxpoolbert.training.sharing import shared
from maxpoolbert.training.sources import describe, load_task, own_tables


@dataclass
class Plan:
    request: Request
    folder: OutputFolder
    tables: dict[str, TableSource]
    task: Task
    model: Any
    tokenizer: Any
    train_rows: list[TokenRow]
    validation_rows: dict[str, list[TokenRow]]
    recipe: Recipe
    args: TrainingArguments
    settings: dict[str, Any]
    fingerprint: str
    resume_from: str | None

    @property
    def is_main(self) -> bool:
        return self.args.process_index == 0


def make_plan(request: Request, task: Task | None = None) -> Plan:
    """`task` stands in for the data that the request names."""
    options, given = request.options, request.given
    folder = OutputFolder(options.output_dir)
    tables = own_tables(options, request.stages)
    _protect_what_exists(request, folder, tables or {})
    scored = None if request.trains else stored_config(options)
    data_seed = request.seed if given.get("data_seed") is None else given["data_seed"]
    task = task or load_task(options, request.stages, tables, seed=data_seed, scored=scored)
    say(describe(task))

    is_ours = (scored or stored_config(options)).get("model_type") == "maxpoolbert"
    if not request.trains and not is_ours:
        options.head = options.head or "cls"  # A stock classifier's head.
    set_seed(request.seed)
    model = build_model(options, task, trains=request.trains)
    tokenizer = load_tokenizer(options, task, model.config.backbone_config, keeps_length=is_ours and not request.trains)
    if len(tokenizer) > model.config.backbone_config.vocab_size:
        raise UserError("The tokenizer has more tokens than the backbone has embeddings. Check --tokenizer_name.")
    train_rows = tokenize_split(tokenizer, task, task.train, "training") if task.train else []
    validation_rows = {
        key: tokenize_split(tokenizer, task, split, "validation") for key, split in task.validation.items()
    }

    recipe, fingerprint, resume_from = Recipe({}), "", None
    if task.train:
        lengths = [len(row["input_ids"]) for row in train_rows]
        pairs = len(task.text_columns) == 2 and tokenizer.sep_token_id is not None
        flags = {name: value for name, value in vars(options).items() if value is not None} | given
        recipe = choose_recipe(options.recipe, model, lengths, flags, lora=options.use_lora, pairs=pairs)
        fingerprint = request.fingerprint(task.train)
        asked = given.get("resume_from_checkpoint")
        # Another machine's disk holds only fragments of checkpoints, so the first process alone may object to them.
        may_discard = options.overwrite_output_dir or not is_first_process()
        resume_from = folder.checkpoint_to_resume(fingerprint, asked=asked, may_discard=may_discard)
        if resume_from:
            _check_checkpoint_fits(resume_from, model.config)
    # Scores along the way give the report its learning curve. GLUE runs stay as the transformers example has them.
    curve = {"eval_strategy": "steps", "eval_steps": 0.25} if task.validation and not task.glue_name else {}
    args = training_arguments(options.output_dir, curve | recipe.arguments, given)
    return Plan(
        request=request,
        folder=folder,
        tables=tables or {},
        task=task,
        model=model,
        tokenizer=tokenizer,
        train_rows=train_rows,
        validation_rows=validation_rows,
        recipe=recipe,
        args=args,
        settings=describe_settings(options, recipe, args, model, tokenizer) if task.train else {},
        fingerprint=fingerprint,
        resume_from=resume_from,
    )


def _protect_what_exists(request: Request, folder: OutputFolder, tables: dict[str, TableSource]) -> None:
    options = request.options
    predictions = (folder.path / PREDICTIONS_FILE).resolve()
    if any(isinstance(table, str) and Path(table).resolve() == predictions for table in tables.values()):
        raise UserError(f"{predictions} is both an input and this run's output. Choose another --output_dir.")
    if request.trains and options.use_lora and folder.is_at(options.model_name_or_path):
        raise UserError("A LoRA run cannot replace the backbone that its adapter needs. Choose another --output_dir.")
    if options.overwrite_output_dir:
        return
    if request.trains:
        folder.refuse_to_replace_a_model()
    else:
        folder.refuse_to_mix_results(options.model_name_or_path)


def _check_checkpoint_fits(checkpoint: str, config: Any) -> None:
    """An adapter's checkpoint has no config to compare."""
    path = Path(checkpoint, "config.json")
    stored = json.loads(path.read_bytes()) if path.exists() else config.to_dict()
    names = [*stored.get("id2label", {}).values()]
    if stored.get("head") != config.head or names != [*config.id2label.values()]:
        raise UserError(f"{checkpoint} has another head or other labels. To start from it, use --model_name_or_path.")


def tokenize_split(tokenizer: Any, task: Task, split: Split, role: str) -> list[TokenRow]:
    rows, cut = shared(
        f"{role} tokens",
        lambda: (tokenizer.name_or_path, len(tokenizer), tokenizer.model_max_length, tuple(split.texts)),
        lambda: tokenize(tokenizer, split.texts),
    )
    if tokenizer.model_max_length < NO_LENGTH_LIMIT:
        note = f"{cut / len(rows):.1%} of the {role} rows ({cut:,}) are cut to {tokenizer.model_max_length} tokens."
        say(note)
        task.notes += [note] if cut else []
    return rows
