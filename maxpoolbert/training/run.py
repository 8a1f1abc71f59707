"""One run, top to bottom: plan, fit, score, save, predict, report, push."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxpoolbert.console import quiet_libraries, say
from maxpoolbert.errors import lost_process_explained
from maxpoolbert.files import written_whole
from maxpoolbert.report import write_report
from maxpoolbert.tables import TableSource
from maxpoolbert.training.arguments import user_schedules_saves
from maxpoolbert.training.card import headline_scores, hub_name
from maxpoolbert.training.fitting import fit, prepare_trainer
from maxpoolbert.training.folder import REPORT_FILE, RESULTS_FILE, SCORING_REPORT_FILE
from maxpoolbert.training.hub import HubRepository
from maxpoolbert.training.plan import Plan, make_plan, tokenize_split
from maxpoolbert.training.predictions import write_predictions
from maxpoolbert.training.probe import learn_from_new_rows
from maxpoolbert.training.request import Request
from maxpoolbert.training.saving import save_model
from maxpoolbert.training.scoring import Scoring


@dataclass
class TrainingResult:
    output_dir: Path
    scores: dict[str, float]  # As in `all_results.json`. Empty on every process but the first.
    summary: str


def train(
    data: TableSource | None = None,
    *,
    validation: TableSource | None = None,
    test: TableSource | None = None,
    **flags: Any,
) -> TrainingResult:
    """Fine-tunes a model, as `maxpoolbert train` does. `flags` are its flags, such as `output_dir="model"`.

    Each table is a file, a `datasets.Dataset` or a data frame.
    """
    started = time.monotonic()
    tables = {"train_file": data, "validation_file": validation, "test_file": test}
    request = Request.from_flags(flags | {name: table for name, table in tables.items() if table is not None})
    with quiet_libraries(), lost_process_explained():
        plan = make_plan(request)
        trainer = prepare_trainer(plan) if request.trains else None
        if not plan.is_main:
            if trainer is not None:
                fit(plan, trainer, None)
            return TrainingResult(plan.folder.path, {}, "")
        with plan.folder.locked():
            return _run_main_process(plan, trainer, started)


def _run_main_process(plan: Plan, trainer: Any, started: float) -> TrainingResult:
    """The other processes only share the training. Scores come from this one, whatever their number."""
    task, folder, given = plan.task, plan.folder, plan.request.given
    repository = _open_repository(plan) if given.get("push_to_hub") else None
    scoring, results, history = fit_and_score(plan, trainer, repository)
    _write_results(plan, results)

    lines = [
        f"{name.replace('_', ', ').capitalize()}: "
        + ", ".join(f"{metric} {value:.4f}" for metric, value in values.items())
        for name, values in headline_scores(task, results).items()
    ]
    lines += scoring.warnings + write_predictions(plan, scoring)
    if trainer or scoring.evaluations:
        task.notes += scoring.warnings
        thresholds = scoring.model.config.label_thresholds
        report = folder.path / (REPORT_FILE if trainer else SCORING_REPORT_FILE)
        write_report(report, task, scoring.evaluations, history=history, settings=plan.settings, thresholds=thresholds)
        lines.append(f"Report: {report}")
    if repository:
        repository.push(folder.path)
        lines.append(f"Hub: {repository.url} ({'private' if repository.is_private else 'public'})")
    lines.append(f"Time: {time.monotonic() - started:.0f} s")
    if trainer:
        name = json.dumps(repository.name if repository else str(folder.path))
        lines += [
            f"Model: {folder.path}",
            f"Load it: AutoModelForSequenceClassification.from_pretrained({name}, trust_remote_code=True)",
        ]
    return TrainingResult(folder.path, results, "\n".join(lines))


def fit_and_score(
    plan: Plan, trainer: Any, repository: HubRepository | None = None, *, saves: bool = True
) -> tuple[Scoring, dict[str, float], list[dict[str, float]]]:
    """What a run shares with a cell of a comparison. Returns the answers, all scores, and Trainer's log."""
    folder, given = plan.folder, plan.request.given
    model, results = fit(plan, trainer, repository) if trainer else (plan.model, {})
    scoring = Scoring(plan.task, model, given.get("per_device_eval_batch_size"), not plan.args.disable_tqdm)
    try:
        _score(plan, scoring)
    finally:  # Trained weights are worth keeping even if scoring is interrupted.
        if trainer and saves:
            caveats = [evaluation.caveat for evaluation in scoring.evaluations if evaluation.caveat]
            with folder.new_model() as staged:
                scoring.model = save_model(plan, model, staged, scores=scoring.scores, caveats=caveats)
    if trainer and not user_schedules_saves(given):
        folder.remove_checkpoints()
    history = list(trainer.state.log_history) if trainer else []
    if trainer and scoring.scores:
        trainer.log(dict(scoring.scores))  # For --report_to.
    return scoring, results | scoring.scores, history


def _score(plan: Plan, scoring: Scoring) -> None:
    task = plan.task
    scoring.model.to(plan.args.device)
    calibrates = plan.request.trains and not task.glue_name  # A GLUE dev set is reported, so nothing is fitted on it.
    for suffix, split in task.validation.items():
        scoring.run("eval", suffix, split, plan.validation_rows[suffix], calibrates=calibrates)
    are_spare = task.validation_is_ours and not task.is_subsampled
    if plan.recipe.reuses_validation and are_spare and not plan.args.load_best_model_at_end:
        _learn_from_validation_rows(plan, scoring)
    for suffix, split in task.test.items():
        if split.labels is not None:
            scoring.run("predict", suffix, split, tokenize_split(plan.tokenizer, task, split, "test"))


def _learn_from_validation_rows(plan: Plan, scoring: Scoring) -> None:
    validation = scoring.evaluations[0]
    learn_from_new_rows(scoring.model, plan.train_rows, plan.validation_rows[""], validation.labels)
    note = (
        "Rows are scarce, so once the validation rows were scored, the model's last layer learned from them too. "
        "The validation figures describe the model before that."
    )
    say(note)
    validation.caveat = f"{validation.caveat} {note}".lstrip()


def _open_repository(plan: Plan) -> HubRepository:
    given, options = plan.request.given, plan.request.options
    private = given.get("hub_private_repo")
    # Files on the user's disk may be their own, even in GLUE's layout.
    is_all_public = plan.task.glue_name and options.data_dir is None and hub_name(options.model_name_or_path)
    return HubRepository(
        given.get("hub_model_id") or plan.folder.path.resolve().name,
        private=not is_all_public if private is None else private,
        token=given.get("hub_token") or options.token,
        revision=given.get("hub_revision"),
    )


def _write_results(plan: Plan, results: dict[str, float]) -> None:
    """Scoring a model in its own folder keeps the training figures that are there."""
    path = plan.folder.path / RESULTS_FILE
    is_own_folder = path.exists() and plan.folder.is_at(plan.request.options.model_name_or_path)
    earlier = json.loads(path.read_bytes()) if is_own_folder else {}
    with written_whole(path) as staged:
        staged.write_text(json.dumps(earlier | results, indent=2, sort_keys=True) + "\n")
