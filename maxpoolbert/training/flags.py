"""Parses a training command line into the flags that were given, leaving the rest to the recipe."""

import argparse
import dataclasses
import difflib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn, get_args

from maxpoolbert.errors import UserError, explained
from maxpoolbert.training.options import Options

_REPLACED = {
    "warmup_ratio": "--warmup_steps, which takes a share such as 0.1",
    "group_by_length": "--train_sampling_strategy group_by_length",
    "evaluation_strategy": "--eval_strategy",
    "no_cuda": "--use_cpu",
}
_GUESSES = {
    "epochs": "num_train_epochs",
    "batch_size": "per_device_train_batch_size",
    "lr": "learning_rate",
    "model": "model_name_or_path",
    "k": "num_pooled_layers",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**{"allow_abbrev": False, "suggest_on_error": True, **options})

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


def parse_training_flags(argv: Sequence[str], program: str) -> dict[str, Any]:
    if len(argv) == 1 and argv[0].endswith(".json"):
        with explained(f"Cannot read {argv[0]}", "It must hold one JSON object of flags and values."):
            return dict(json.loads(Path(argv[0]).read_bytes()))
    parser = _own_parser(program)
    flags, rest = parser.parse_known_args(argv)
    if rest:
        flags, rest = _trainer_parser(program).parse_known_args(
            ["--help" if word == "--help_trainer" else word for word in rest], flags
        )
    if rest and not rest[0].startswith("-"):
        raise UserError(f"{rest[0]!r} belongs to no flag. Give a file of labelled texts as --train_file.")
    if rest:
        raise unknown_flag(rest[0].partition("=")[0].lstrip("-"))
    return vars(flags)


def unknown_flag(name: str) -> UserError:
    from transformers import TrainingArguments

    if name in _REPLACED:
        return UserError(f"transformers 5 has no --{name}. Use {_REPLACED[name]}.")
    known = [*field_names(Options), *field_names(TrainingArguments)]
    guess = [_GUESSES[name]] if name in _GUESSES else difflib.get_close_matches(name, known, n=1)
    return UserError(f"Unknown flag {name!r}. {f'Did you mean --{guess[0]}?' if guess else 'See --help.'}")


def field_names(dataclass: Any) -> Iterable[str]:
    return [field.name for field in dataclasses.fields(dataclass) if field.init]


def _own_parser(program: str) -> Parser:
    parser = Parser(
        prog=program,
        usage="%(prog)s [--train_file FILE | --task_name TASK] [--output_dir DIR] [flags]",
        description="Fine-tunes an encoder with a MaxPoolBERT head. With no data, it trains on a bundled sample.",
        epilog="Every flag of TrainingArguments works too, such as --learning_rate, --num_train_epochs, "
        "--per_device_train_batch_size, --seed, --do_predict, --push_to_hub and --bf16 false. "
        "--help_trainer lists them.",
        argument_default=argparse.SUPPRESS,
    )
    for field in dataclasses.fields(Options):
        details = dict(field.metadata)
        kind = (get_args(field.type) or [field.type])[0]
        details |= (
            {"type": parse_boolean, "nargs": "?", "const": True, "metavar": "BOOL"} if kind is bool else {"type": kind}
        )
        if field.default is not None and kind is not bool:
            details["help"] += f" Default: {field.default}."
        parser.add_argument(f"--{field.name}", *details.pop("aliases", ()), **details)
        if field.default is True:
            parser.add_argument(f"--no_{field.name}", dest=field.name, action="store_false", help=argparse.SUPPRESS)
    return parser


def _trainer_parser(program: str) -> argparse.ArgumentParser:
    from transformers import HfArgumentParser, TrainingArguments

    source = HfArgumentParser(TrainingArguments, add_help=False)  # type: ignore[arg-type]
    for action in source._actions:
        action.default = argparse.SUPPRESS
        if action.type is not None and getattr(action.type, "__name__", "") == "string_to_bool":
            action.nargs, action.const = "?", True  # Flags that default to None would otherwise need a value.
        if action.dest == "fsdp":  # It takes True or a string of options, and is parsed as a string alone.
            action.nargs, action.const = "?", True
            action.type = lambda word: {"true": True, "false": False}.get(word.lower(), word)
    return Parser(prog=program, parents=[source])


def parse_boolean(word: str) -> bool:
    from transformers.hf_argparser import string_to_bool

    return string_to_bool(word)
