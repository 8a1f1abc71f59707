"""Makes `TrainingArguments` from the hardware, the recipe and the user's flags, in rising order of priority."""

import os
from typing import Any

import torch
from transformers import TrainingArguments

from maxpoolbert.console import say
from maxpoolbert.errors import explained
from maxpoolbert.training.threads import use_all_cores

_SAVE_FLAGS = ("save_strategy", "save_steps", "load_best_model_at_end")


def has_native_bf16(*, use_cpu: bool) -> bool:
    if use_cpu:
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def user_schedules_saves(given: dict[str, Any]) -> bool:
    """If not, checkpoints are ours: written by the clock for resuming, and removed once the model is saved."""
    return any(given.get(flag) for flag in _SAVE_FLAGS)


def hardware_arguments(given: dict[str, Any]) -> dict[str, Any]:
    launched_on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    # accelerate joins CPU processes, and allows them bf16, only when it is told that they are on the CPU.
    use_cpu = given.get("use_cpu", launched_on_cpu or not torch.accelerator.is_available())
    # `accelerate launch` passes "no" when it was told nothing, so only another value is the user's choice.
    precision_chosen = given.get("fp16") or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    return {"use_cpu": use_cpu, "bf16": not precision_chosen and has_native_bf16(use_cpu=use_cpu)}


def training_arguments(output_dir: str, recipe: dict[str, Any], given: dict[str, Any]) -> TrainingArguments:
    defaults: dict[str, Any] = hardware_arguments(given) | {
        "per_device_eval_batch_size": 64,
        "logging_steps": 0.02,
        "logging_nan_inf_filter": False,  # It hides a NaN loss, and waits for the device at every step.
        "remove_unused_columns": False,
        "ddp_find_unused_parameters": False,
        "disable_tqdm": False,
    }
    settings = defaults | recipe
    if "eval_steps" in given:
        settings["eval_strategy"] = "steps"
    if not user_schedules_saves(given):
        settings |= {"save_strategy": "no", "save_total_limit": 1}
    elif given.get("load_best_model_at_end"):  # Trainer wants saves and evaluations at the same moments.
        strategy = given.get("eval_strategy", "steps" if {"eval_steps", "save_steps"} & given.keys() else "epoch")
        steps = given.get("eval_steps", given.get("save_steps", 0.2))
        strategy = given.get("save_strategy") if given.get("save_strategy") in ("steps", "epoch") else strategy
        settings |= {"eval_strategy": strategy, "save_strategy": strategy, "eval_steps": steps, "save_steps": steps}
    # Pushing is ours. Trainer would upload the whole folder, and pickle the token into each checkpoint.
    settings |= given | {"output_dir": output_dir, "push_to_hub": False, "hub_token": None}
    with explained("These flags cannot be used"):
        arguments = TrainingArguments(**settings)
    if arguments.device.type == "cpu":
        use_all_cores()
    use_one_gpu(arguments)
    return arguments


def use_one_gpu(arguments: TrainingArguments) -> None:
    """Without a launcher Trainer would use DataParallel, which multiplies the batch and skips mixed precision."""
    if arguments.n_gpu > 1:
        say(f"Using one of {arguments.n_gpu} GPUs. To use them all, start this with `accelerate launch`.")
        arguments._n_gpu = 1
