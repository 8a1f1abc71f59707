"""Runs Trainer's loop for a plan, and hands back a plain model."""

from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import Trainer

from maxpoolbert.console import say
from maxpoolbert.errors import UserError, explained
from maxpoolbert.files import staging_folder
from maxpoolbert.tokens import NO_LENGTH_LIMIT
from maxpoolbert.training.applying import adapt_trainer, prepare_first_step
from maxpoolbert.training.arguments import user_schedules_saves
from maxpoolbert.training.building import build_model
from maxpoolbert.training.callbacks import DIVERGED, AfterSave, LossInProgressBar, TimedCheckpoints
from maxpoolbert.training.fallback import Start
from maxpoolbert.training.hub import HubRepository
from maxpoolbert.training.plan import Plan
from maxpoolbert.training.saving import save_model
from maxpoolbert.training.trained_rows import train_only_seen_tokens
from maxpoolbert.training.trainer import Collator, make_trainer, with_labels

# All but cuDNN's, which compiles for each new shape of batch: on an H100, for longer than a short run's steps take.
_ATTENTION_KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]


def prepare_trainer(plan: Plan) -> Trainer:
    task, options, given = plan.task, plan.request.options, plan.request.given
    assert task.train is not None
    limit = plan.tokenizer.model_max_length
    collator = Collator(plan.tokenizer, limit if options.pad_to_max_length and limit < NO_LENGTH_LIMIT else 0)
    validation = with_labels(plan.validation_rows[""], task.validation[""].labels) if task.validation else None
    rows = with_labels(plan.train_rows, task.train.labels)
    trainer = make_trainer(plan.model, plan.args, task, collator, rows, validation, cuda_graphs=options.cuda_graphs)
    adapt_trainer(trainer, plan.recipe, plan.tokenizer)
    train_only_seen_tokens(trainer, (row["input_ids"] for row in rows))
    if not user_schedules_saves(given) and given.get("save_strategy") != "no":
        trainer.add_callback(TimedCheckpoints())
    return trainer


@sdpa_kernel(_ATTENTION_KERNELS)
def fit(plan: Plan, trainer: Trainer, repository: HubRepository | None) -> tuple[Any, dict[str, float]]:
    """The trained model and Trainer's figures. The model is None on every process but the first."""
    args, given = plan.args, plan.request.given
    # This waits, so every process has read the folder before the first one changes it.
    if len(set(gather_object([plan.resume_from]))) > 1:
        raise UserError("The machines see different checkpoints. To resume, put --output_dir on a shared disk.")
    if plan.is_main:
        plan.folder.begin(plan.fingerprint, resumes=plan.resume_from is not None)
    say(f"Backbone: {plan.request.options.model_name_or_path}")
    say("Settings: " + ", ".join(f"{name} {value}" for name, value in plan.settings.items()))
    if args.bf16 and "bf16" not in given:
        say("This hardware runs bf16 natively, so training uses it. --bf16 false turns it off.")
    if plan.resume_from:
        say(f"Resuming from {plan.resume_from}.")
    pushes_progress = given.get("hub_strategy", "every_save" if user_schedules_saves(given) else "end") != "end"
    if given.get("push_to_hub") and pushes_progress:
        trainer.add_callback(AfterSave(partial(_push_progress, plan, trainer, repository)))
    start = _start(plan, trainer)
    try:
        results = trainer.train(plan.resume_from).metrics | {"train_samples": len(plan.train_rows)}
    finally:
        if bars := trainer.pop_callback(LossInProgressBar):
            bars.close()  # type: ignore[attr-defined]
    trainer.optimizer.state.clear()  # type: ignore[union-attr]
    model = _whole_model(plan, trainer)
    if model is not None and start is not None and (note := start.reason_to_return(trainer, model)):
        say(note)
        plan.task.notes.append(note)
        model = _new_model(plan)
        model.load_state_dict(start.head, strict=False)
    return model, results


def _start(plan: Plan, trainer: Trainer) -> Start | None:
    """Returns the start if it is a working model that the validation rows may prefer to the fine-tuned one."""
    task = plan.task
    assert task.train is not None and task.train.labels is not None
    is_fitted = prepare_first_step(
        trainer,
        plan.recipe,
        plan.tokenizer,
        plan.train_rows,
        task.train.labels,
        evaluated=plan.validation_rows.get("", []) if plan.args.eval_strategy != "no" else [],
        scales_target=plan.request.options.recipe == "auto" or not task.glue_name,
    )
    return Start.record(plan, trainer) if is_fitted and task.validation_is_ours else None


def _new_model(plan: Plan) -> Any:
    with torch.random.fork_rng(devices=[]):  # A new head draws random numbers, which the run must not notice.
        model = build_model(plan.request.options, plan.task, trains=True)
    model.config.logit_scale, model.config.logit_offset = plan.model.config.logit_scale, plan.model.config.logit_offset
    return model.eval()


def _whole_model(plan: Plan, trainer: Trainer) -> Any:
    """The current weights in a new model, free of sharding, autocast and compilation. Every process must call it."""
    state = trainer.accelerator.get_state_dict(trainer.model_wrapped if trainer.deepspeed else trainer.model)
    if not plan.is_main:
        return None
    if not all(tensor.sum().isfinite() for tensor in state.values()):
        raise UserError(DIVERGED)
    model = _new_model(plan)
    model.load_state_dict(state)
    return model


def _push_progress(plan: Plan, trainer: Trainer, repository: HubRepository | None, step: int) -> None:
    model = _whole_model(plan, trainer)
    if repository is None:
        return
    checkpoint = f"checkpoint-{step}"
    places = {"checkpoint": "last-checkpoint", "all_checkpoints": checkpoint}
    with staging_folder(plan.folder.path) as staged:
        save_model(plan, model, staged, scores={}, caveats=[])
        try:
            with explained(f"The push at step {step} failed", "Training goes on."):
                repository.upload_model(staged, f"Training in progress, step {step}")
                if place := places.get(plan.request.given.get("hub_strategy", "")):
                    repository.upload_checkpoint(plan.folder.path / checkpoint, place)
        except UserError as error:
            say(str(error))
