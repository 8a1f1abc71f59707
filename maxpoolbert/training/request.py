"""Sorts and checks what the user asked for, before anything is loaded."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from transformers import TrainingArguments

from configuration_maxpoolbert import HEADS
from maxpoolbert.data.task import Split
from maxpoolbert.errors import UserError
from maxpoolbert.training.flags import field_names, unknown_flag
from maxpoolbert.training.options import Options
from maxpoolbert.training.recipes import REVISIONS

_POSITIVE = (
    *("max_train_samples", "max_eval_samples", "max_predict_samples", "lora_rank", "lora_alpha", "num_train_epochs"),
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
)
# Flags that may differ between a killed run and the one that resumes it, because the weights do not depend on them.
_INCIDENTAL = (
    *("overwrite_", "resume_", "output_dir", "push_", "hub_", "token", "cache_dir", "log", "report_", "disable_tqdm"),
    *("do_", "train_file", "validation_file", "test_file", "data_dir", "submission_file", "local_rank"),
)


@dataclass
class Request:
    options: Options
    given: dict[str, Any]  # The `TrainingArguments` flags that the user set.
    stages: set[str]

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> Self:
        own, stock = set(field_names(Options)), set(field_names(TrainingArguments))
        if unknown := sorted(flags.keys() - own - stock):
            raise unknown_flag(unknown[0])
        flags = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in flags.items()}
        options = Options(**{name: value for name, value in flags.items() if name in own})
        given = {name: value for name, value in flags.items() if name not in own}
        _check(options, flags)

        asked = {"train": given.get("do_train"), "validation": given.get("do_eval"), "test": given.get("do_predict")}
        if not any(asked.values()):  # `--do_eval false` alone switches that stage off and leaves the others on.
            usual = {"train": True, "validation": True, "test": options.test_file is not None}
            asked = {stage: usual[stage] and value is None for stage, value in asked.items()}
        if given.get("eval_strategy", "no") != "no" or given.get("load_best_model_at_end") or "eval_steps" in given:
            asked["validation"] = True
        if not any(asked.values()):
            raise UserError("There is nothing to do. Add --do_train, --do_eval or --do_predict.")
        if given.get("push_to_hub") and not asked["train"]:
            raise UserError("--push_to_hub needs --do_train. To push a finished model, use `maxpoolbert push`.")
        return cls(options, given, {stage for stage, wanted in asked.items() if wanted})

    @property
    def trains(self) -> bool:
        return "train" in self.stages

    @property
    def seed(self) -> int:
        return self.given.get("seed", TrainingArguments.seed)

    def fingerprint(self, train: Split) -> str:
        """Equal for two runs only if one may resume the other."""
        flags = {**vars(self.options), **self.given}
        kept = sorted((name, str(value)) for name, value in flags.items() if not name.startswith(_INCIDENTAL))
        digest = hashlib.sha256(
            ascii((kept, REVISIONS[self.options.recipe], self.options.tokenizer_name, train.texts)).encode()
        )
        digest.update(b"" if train.labels is None else train.labels.tobytes())
        return digest.hexdigest()


def _check(options: Options, flags: dict[str, Any]) -> None:
    if options.head is not None and options.head not in HEADS:
        raise UserError(f"Unknown head {options.head!r}. Set --head to one of: {', '.join(HEADS)}.")
    for name, field in Options.__dataclass_fields__.items():
        choices = field.metadata.get("choices")
        if choices and flags.get(name) not in (None, *choices):
            raise UserError(f"Set --{name} to one of: {', '.join(choices)}.")
    for name in _POSITIVE:
        if flags.get(name) is not None and flags[name] <= 0:
            raise UserError(f"--{name} must be above 0.")
    for name in ("seed", "data_seed"):
        if not 0 <= (flags.get(name) or 0) < 2**32:
            raise UserError(f"--{name} must be from 0 to {2**32 - 1}.")
    if options.max_seq_length is not None and options.max_seq_length < 8:
        raise UserError("--max_seq_length must be at least 8. Leave it out to read your own texts whole.")
    if options.validation_share is not None and not 0 < options.validation_share < 1:
        raise UserError("--validation_share must lie between 0 and 1, such as 0.1.")
    if not 0 <= options.lora_dropout < 1:
        raise UserError("--lora_dropout must be at least 0 and below 1.")
    if options.submission_file and not Path(options.submission_file).resolve().parent.is_dir():
        raise UserError(f"The folder of {options.submission_file} is missing. Check --submission_file.")
    name = options.model_name_or_path
    if (name.startswith((".", "/", "~")) or name.count("/") > 1) and not Path(name).is_dir():
        raise UserError(f"The folder {name} is missing. Set --model_name_or_path to a model's folder or Hub name.")
