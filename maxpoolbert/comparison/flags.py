"""Parses the command line of `maxpoolbert compare`. Imports nothing heavy, so that `--help` answers at once."""

import argparse
from collections.abc import Sequence
from typing import Any

from maxpoolbert.errors import UserError
from maxpoolbert.training.flags import Parser, parse_training_flags


def parse_comparison_flags(argv: Sequence[str], program: str) -> dict[str, Any]:
    """The arguments of `compare`."""
    if len(argv) == 1 and argv[0].endswith(".json"):
        return parse_training_flags(argv, program)
    known, rest = _parser(program).parse_known_args(argv)
    flags = vars(known)
    if len(flags.get("seeds", ())) == 1 and flags["seeds"][0].isdecimal():
        flags["seeds"] = int(flags["seeds"][0])
    if "vary" in flags:
        flags["vary"] = _axes(flags["vary"])
    return flags | parse_training_flags(rest, program)


def _axes(groups: list[list[str]]) -> dict[str, list[str]]:
    """`--vary a=1,2 b=3,4` and `--vary a 1 2 --vary b 3 4` are the same."""
    axes: dict[str, list[str]] = {}
    for words in groups:
        for index, word in enumerate(words):
            if index == 0 or "=" in word:
                name, _, word = word.partition("=")
            axes.setdefault(name, []).extend([word] if word else [])
    if empty := [name for name, values in axes.items() if not values]:
        raise UserError(f"--vary {empty[0]} has no values. Write it like --vary learning_rate=2e-5,5e-5.")
    return axes


def _parser(program: str) -> Parser:
    parser = Parser(
        prog=program,
        usage="%(prog)s [--tasks TASK ...] [--heads HEAD ...] [--seeds N] --output_dir DIR [flags]",
        description="Trains every combination of tasks, heads and seeds, and says which heads beat the baseline. "
        "The same command resumes, and a wider one adds to the folder. Lists take spaces or commas.",
        epilog="The flags of `maxpoolbert train` work too and apply to every run, such as --recipe, --data_dir, "
        "--train_file, --test_file and --learning_rate.",
        argument_default=argparse.SUPPRESS,
    )

    def several(name: str, metavar: str, help: str) -> None:
        parser.add_argument(name, nargs="+", action="extend", metavar=metavar, help=help)

    parser.add_argument("--output_dir", required=True, metavar="DIR", help="Where the results and the report go.")
    several("--tasks", "TASK", "GLUE names, or files of labelled texts. By default, the bundled sample.")
    several("--heads", "HEAD", "Heads, or all; max_seq_mha by default. The baseline is added.")
    several("--seeds", "N", "A lone number is a count: 5, the default, means 1 to 5. Or name them: 7 8 9, or 7-9.")
    several("--backbones", "MODEL", "Folders or Hub names.")
    several("--recipes", "RECIPE", "Values of --recipe.")
    several("--train_sizes", "SIZE", "Stratified subsamples: a row count, rows a class such as 8/class, or all.")
    parser.add_argument(
        "--vary",
        nargs="+",
        action="append",
        metavar="FLAG=VALUES",
        help="Any training flag as an axis: k=1,2,3 num_pooling_heads=1,4 use_lora=false,true learning_rate=2e-5,5e-5.",
    )
    several("--baseline", "FLAG=VALUE", "What runs are compared with, all else being equal. Default: head=cls.")
    parser.add_argument("--metric", help="The score to judge by, such as f1. By default, each task's main one.")
    parser.add_argument("--keep_models", action="store_true", help="Save each run's model under models/.")
    parser.add_argument("--report_only", action="store_true", help="Report what has finished, and train nothing.")
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="Runs at a time, which share the cores. By default one for each GPU, one on a CPU and 16 on a cluster. "
        "0 trains in this process.",
    )
    parser.add_argument("--cluster", choices=("slurm", "local"), help="Send each run out as a job, through submitit.")
    several("--cluster_options", "NAME=VALUE", "submitit's parameters, such as slurm_partition=gpu timeout_min=600.")
    return parser
