"""The `maxpoolbert` command. Each subcommand imports what it needs only once its flags have parsed."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from maxpoolbert import __version__
from maxpoolbert.allocator import keep_freed_memory
from maxpoolbert.comparison.flags import parse_comparison_flags
from maxpoolbert.console import printable, say
from maxpoolbert.errors import UserError
from maxpoolbert.files import written_whole
from maxpoolbert.training.flags import Parser, parse_boolean, parse_training_flags

_MODEL_HELP = "A model's folder or Hub name."
_MODEL_OR_EXPORT_HELP = "A model's folder or Hub name, or an export."


def _train(argv: Sequence[str], program: str) -> None:
    """Fine-tune a classifier on your own file or a GLUE task."""
    flags = parse_training_flags(argv, program)
    from maxpoolbert.training.run import train

    if summary := train(**flags).summary:
        print(printable(summary))


def _compare(argv: Sequence[str], program: str) -> None:
    """Find out whether a head helps: paired runs over several seeds, with a verdict."""
    flags = parse_comparison_flags(argv, program)
    from maxpoolbert.comparison.run import compare

    result = compare(**flags)
    print(printable(result.summary))
    if result.failed:
        raise UserError(f"{result.failed} of the runs failed. The same command tries them again.")


def _predict(argv: Sequence[str], program: str) -> None:
    """Add `prediction` and `confidence` columns to a file."""
    parser = Parser(prog=program, description=_predict.__doc__)
    parser.add_argument("model", help=_MODEL_OR_EXPORT_HELP)
    parser.add_argument("data", metavar="input", nargs="?", default="-", help="A table; standard input by default.")
    parser.add_argument("--output", default="-", help="A .csv, .tsv, .jsonl, .json, .parquet or .xlsx file to write.")
    parser.add_argument("--text_column", help="By default, the column that the model was trained on.")
    parser.add_argument("--text_pair_column", help="The same, for the second text of a pair.")
    parser.add_argument("--top_k", type=int, default=1, help="How many labels to give for each row.")
    parser.add_argument("--min_confidence", type=float, help="Below this, from 0 to 1, the prediction is left empty.")
    flags = parser.parse_args(argv)
    from maxpoolbert.inference.prediction import predict_to_file

    rows = predict_to_file(**vars(flags))
    if flags.output != "-":
        say(f"Wrote {rows:,} rows to {flags.output}.")


def _explain(argv: Sequence[str], program: str) -> None:
    """Show which words drove a prediction, and which layers won the maximum."""
    parser = Parser(prog=program, description=_explain.__doc__)
    parser.add_argument("model", help=_MODEL_OR_EXPORT_HELP)
    parser.add_argument("text")
    parser.add_argument("text_pair", nargs="?", help="The second text, for a model of pairs.")
    parser.add_argument("--label", help="Explain this label in place of the predicted one.")
    parser.add_argument("--output", type=Path, help="An .html page to write, in place of the terminal.")
    flags = vars(parser.parse_args(argv))
    page = flags.pop("output")
    if page is not None and page.suffix.lower() not in (".html", ".htm"):
        raise UserError("--output is a web page, so its name must end in .html.")
    from maxpoolbert.inference.explanation import explain

    explanation = explain(**flags)
    if page is None:
        print(explanation.to_terminal())
        return
    with written_whole(page) as staged:
        staged.write_text(explanation.to_html(), encoding="utf-8")
    say(f"Wrote {page}.")


def _export(argv: Sequence[str], program: str) -> None:
    """Write a folder that runs with onnxruntime and tokenizers alone."""
    parser = Parser(prog=program, description=_export.__doc__)
    parser.add_argument("model", help=_MODEL_HELP)
    parser.add_argument("--output", required=True, help="The folder to write.")
    parser.add_argument("--int8", action="store_true", help="Quantise the backbone: smaller, and faster on a CPU.")
    flags = parser.parse_args(argv)
    from maxpoolbert.inference.exporting import export

    print(export(**vars(flags)))


def _push(argv: Sequence[str], program: str) -> None:
    """Push a finished model to the Hub."""
    parser = Parser(prog=program, description=_push.__doc__)
    parser.add_argument("folder", help="The --output_dir of a finished run.")
    parser.add_argument("--hub_model_id", help="By default, the folder's name in your account.")
    parser.add_argument("--hub_private_repo", type=parse_boolean, default=True, metavar="BOOL", help="Default: true.")
    parser.add_argument("--hub_revision", help="The branch to push to.")
    parser.add_argument("--hub_token", help="By default, the one from `hf auth login`.")
    flags = parser.parse_args(argv)
    from maxpoolbert.training.hub import push

    print(push(**vars(flags)))


def _refresh(argv: Sequence[str], program: str) -> None:
    """Give a checkpoint the installed model code, if its logits hold."""
    parser = Parser(prog=program, description=_refresh.__doc__)
    parser.add_argument("model", help="A checkpoint's folder.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Let the check run the folder's own code.")
    flags = parser.parse_args(argv)
    from maxpoolbert.refreshing import refresh

    print(printable(refresh(**vars(flags))))


_COMMANDS = {
    "train": _train,
    "compare": _compare,
    "predict": _predict,
    "explain": _explain,
    "export": _export,
    "push": _push,
    "refresh": _refresh,
}


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    parser = Parser(prog="maxpoolbert", description="Text classifiers with MaxPoolBERT heads.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.__doc__, add_help=False)

    def dispatch() -> None:
        name = parser.parse_args(words[:1]).command
        _COMMANDS[name](words[1:], f"maxpoolbert {name}")

    return _exit_code(dispatch)


def run_glue() -> int:
    return _exit_code(lambda: _train(sys.argv[1:], "run_glue.py"))


def _exit_code(command: Callable[[], None]) -> int:
    keep_freed_memory()
    try:
        command()
    except BrokenPipeError:  # The reader, such as `head`, has enough. Python's own last flush must not complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UserError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    return 0
