"""Turns what the user typed into seeds, and into the flags of each variant."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from configuration_maxpoolbert import HEADS
from maxpoolbert.comparison.tasks import DATA_FLAGS
from maxpoolbert.errors import UserError
from maxpoolbert.training.flags import parse_training_flags

type Flags = dict[str, Any]

_MOST_SEEDS = 1000
_ALIASES = {"k": "num_pooled_layers", "lora": "use_lora", "backbone": "model_name_or_path", "lora_r": "lora_rank"}
_ALIASES |= {"heads": "head", "recipes": "recipe", "backbones": "model_name_or_path", "train_sizes": "train_size"}
_REFUSED = {
    ("push_to_hub", "hub_"): "Add --keep_models, then send the one you want with `maxpoolbert push`.",
    ("resume_from_checkpoint",): "The same command resumes by itself.",
    ("overwrite_output_dir",): "Results are never replaced. To start afresh, choose another --output_dir.",
    ("submission_file",): "Make a submission with `maxpoolbert train`.",
    ("deepspeed", "fsdp", "accelerator_config", "parallelism_config"): "Each run has one device.",
}


def listed(values: Any) -> list[Any]:
    """One value or several, with commas as separators unless they are part of a path."""
    if values is None:
        return []
    several = isinstance(values, list | tuple | range | set | np.ndarray)  # A table is iterable, and is one value.
    items: list[Any] = []
    for value in values if several else [values]:
        if isinstance(value, str) and not Path(value).exists():
            items += filter(None, map(str.strip, value.split(",")))
        elif isinstance(value, np.generic):
            items.append(value.item())
        else:
            items.append(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return items


def choose_seeds(seeds: Any, seed: int | None) -> list[int]:
    if seeds is not None and seed is not None:
        raise UserError("Give --seeds or --seed, not both.")
    if seed is not None:
        return [seed]
    if seeds is None or isinstance(seeds, int):
        count = 5 if seeds is None else seeds
        if not 1 <= count <= _MOST_SEEDS:
            raise UserError(
                f"A lone --seeds is a count, from 1 to {_MOST_SEEDS}. For that one seed, use --seed {count}."
            )
        return list(range(1, count + 1))
    chosen: list[int] = []
    for word in map(str, listed(seeds)):
        match = re.fullmatch(r"(\d+)(?:(?:-|\.\.)(\d+))?", word)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not 0 <= last - first < _MOST_SEEDS:
            raise UserError(f"Cannot read the seed {word!r}. Give --seeds a count (5), seeds (7 8 9) or a range (7-9).")
        chosen += range(first, last + 1)
    if not chosen:
        raise UserError("--seeds is empty. Give a count, such as 5.")
    return list(dict.fromkeys(chosen))


def expand(shared: Flags, axes: Iterable[tuple[str, Any]]) -> list[Flags]:
    """Every combination of the axes' values, each with the flags that all runs share."""
    values: dict[str, list[Any]] = {}
    for spelling, given in axes:
        name = _axis_name(spelling) if given is not None else ""
        for value in listed(given):
            every_head = name == "head" and str(value).lower() == "all"
            values.setdefault(name, []).extend(HEADS if every_head else [_parse(name, value)])
    if twice := sorted(values.keys() & shared.keys()):
        raise UserError(f"--{twice[0]} is both fixed and an axis. Give all its values in one place.")
    for name, value in shared.items():
        _refuse(name, value)
    heads = values.pop("head", None) or [_parse("head", shared.get("head") or "max_seq_mha")]
    values["head"] = heads  # Last, so that it changes fastest and a pair's runs finish together.
    return [shared | dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def choose_baseline(baseline: Any) -> Flags:
    """The flags that turn a variant into its baseline. A bare word names a head."""
    if not isinstance(baseline, Mapping):
        baseline = dict(word.split("=", 1) if "=" in word else ("head", word) for word in listed(baseline))
    changes = {_axis_name(spelling): value for spelling, value in baseline.items()}
    return {name: _parse(name, value) for name, value in changes.items()} or {"head": "cls"}


def _axis_name(spelling: str) -> str:
    name = spelling.lower().lstrip("-").replace("-", "_")
    if name in ("seed", "seeds", "output_dir", "tasks", *DATA_FLAGS):
        raise UserError(f"{name} cannot be an axis or a baseline. For seeds use --seeds, and for data --tasks.")
    return _ALIASES.get(name, name)


def _parse(name: str, value: Any) -> Any:
    if name == "train_size":
        match = re.fullmatch(r"all|([1-9]\d*)((/|[-_ ]?per[-_ ]?)class)?", str(value).lower())
        if not match:
            raise UserError(f"Cannot read the size {value!r}. Give --train_sizes rows (500), 8/class or all.")
        return None if not match[1] else f"{match[1]}/class" if match[2] else int(match[1])
    if isinstance(value, str | Path):
        word = str(value).lower().replace("-", "_") if name in ("head", "recipe") else value
        [value] = parse_training_flags([f"--{name}={word}"], "maxpoolbert compare").values()
    if name == "head" and value not in HEADS:
        raise UserError(f"Unknown head {value!r}. Set --heads to all, or to some of: {', '.join(HEADS)}.")
    _refuse(name, value)
    return value


def _refuse(name: str, value: Any) -> None:
    for starts, fix in _REFUSED.items():
        if value and name.startswith(starts):
            raise UserError(f"--{name} does not apply to a comparison. {fix}")
    if name in ("do_train", "do_eval") and not value:
        raise UserError(f"Every run of a comparison trains and is scored. Leave out --{name}.")
