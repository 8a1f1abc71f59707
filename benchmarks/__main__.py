"""Times MaxPoolBERT against stock and tuned stock transformers, taking turns, and prints Markdown tables."""

import argparse
import multiprocessing
from importlib import metadata

import torch
import transformers

from benchmarks import growth, inference, predict, step, whole_run
from benchmarks.workload import load_workloads
from maxpoolbert.forward import best_device
from maxpoolbert.training.options import DEFAULT_BACKBONE

PARTS = {"step": step.measure, "run": whole_run.measure, "inference": inference.measure, "predict": predict.measure}
PARTS |= {"growth": growth.measure}


def hardware() -> str:
    cpu = torch.cpu.get_capabilities()
    features = ", ".join(name for name in ("avx2", "avx512_f", "avx512_bf16", "amx_bf16") if cpu.get(name))
    gpu = f"; {torch.cuda.get_device_name()}" if best_device().type == "cuda" else ""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    return f"{cpu['cpu_name']} ({features}), {torch.get_num_threads()} threads{gpu}; {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("--data_dir", help="A GLUE download.")
    data.add_argument("--train_file", help="A file of labelled texts, as for `maxpoolbert train`.")
    parser.add_argument("--tasks", nargs="+", default=["cola", "sst2", "mrpc", "rte"])
    parser.add_argument("--models", nargs="+", default=[DEFAULT_BACKBONE, "google-bert/bert-base-uncased"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--use_lora", action="store_true", help="Train LoRA adapters, on both sides.")
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--max_seq_length", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="The spread is the lowest and highest round's ratio.")
    parser.add_argument("--steps", type=int, default=3, help="Training steps in a round.")
    parser.add_argument("--epochs", type=float, default=1, help="The length of a whole run.")
    parser.add_argument(
        "--auto_epochs", type=float, help="Time this much of our auto recipe against tuned stock's run."
    )
    parser.add_argument("--max_train_samples", type=int, default=4000, help="The most rows in a whole run.")
    parser.add_argument("--pipeline_rows", type=int, default=256, help="Rows in a round of `pipeline`.")
    parser.add_argument("--predict_rows", type=int, default=20_000, help="Memory is measured at ten times this too.")
    settings = parser.parse_args()

    # Each contender gets its own process, so that none inherits another's memory or kernel caches.
    multiprocessing.set_forkserver_preload(["benchmarks.step", "benchmarks.inference", "peft"])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(hardware())
    for workload in load_workloads(settings):
        for part in settings.parts:
            PARTS[part](workload, settings)


if __name__ == "__main__":
    main()
