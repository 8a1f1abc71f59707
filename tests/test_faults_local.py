"""Kills, full and read-only disks, damaged files and rival runs. The last good model must survive each."""

import io
import itertools
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
from processes import RUN_GLUE, flags, python
from safetensors.torch import load_file
from torch.testing import assert_close

from maxpoolbert import MaxPoolBertForSequenceClassification as Classifier
from maxpoolbert import UserError, predict, predict_to_file, push
from maxpoolbert.files import whole_model_in
from maxpoolbert.inference import exporting
from maxpoolbert.training import run
from maxpoolbert.training.callbacks import StopOnNan
from maxpoolbert.training.folder import OutputFolder, model_files

resource = pytest.importorskip("resource")
pytestmark = [
    pytest.mark.skipif(torch.accelerator.is_available(), reason="a process that has used a GPU cannot fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


class Child:
    """Runs a function in a fork of this process, where limits, signals and a change of user are real."""

    def __init__(self, function):
        context = multiprocessing.get_context("fork")
        self.messages = context.SimpleQueue()
        self.process = context.Process(target=self.run, args=(function,))
        self.process.start()

    def run(self, function):
        try:
            function()
        except (UserError, KeyboardInterrupt) as error:
            self.messages.put(str(error) or "interrupted")
        except Exception:
            self.messages.put(traceback.format_exc()[-4000:])
        else:
            self.messages.put("finished")

    def outcome(self):
        self.process.join(200)
        code = self.process.exitcode
        self.process.kill()
        assert code in (0, -signal.SIGKILL)
        return "killed" if code else self.messages.get()


def save(folder, **options):
    tiny.classifier(**options).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def contents(folder):
    return {name: (folder / name).read_bytes() for name in model_files(folder)}


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill"])
def test_a_signal_at_any_step_of_a_save_leaves_one_whole_model(signal_number, tmp_path):
    old, new = save(tmp_path / "old"), save(tmp_path / "new", head="mean")
    for path in [*old.glob("*.py"), *new.glob("*.py")]:  # More of the same steps.
        path.unlink()
    (old / "vocab.txt").write_text("The new model has no such file.")
    models, seen = [contents(old), contents(new)], set()

    def save_until(step, folder):
        steps = itertools.count()

        def stop(event, _):
            if event in ("os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir") and next(steps) == step:
                signal.raise_signal(signal_number)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with OutputFolder(folder).new_model() as staged:
            sys.addaudithook(stop)
            shutil.copytree(new, staged, dirs_exist_ok=True)

    for step in itertools.count():
        folder = shutil.copytree(old, tmp_path / str(step))
        outcome = Child(lambda: save_until(step, folder)).outcome()  # noqa: B023
        kept = contents(whole_model_in(folder))
        seen.add(models.index(kept))
        if not (folder / "config.json").exists() and "read" not in seen:
            assert predict(folder, ["good"]) == predict(new, ["good"])
            seen.add("read")
        OutputFolder(folder)  # The next run tidies up.
        assert contents(folder) == kept
        if outcome == "finished":
            break
    assert seen == ({0, 1, "read"} if signal_number == signal.SIGKILL else {0, 1})


def test_ctrl_c_while_an_export_is_replaced_keeps_the_earlier_one(tmp_path, monkeypatch):
    def write(_, folder, **options):
        folder.mkdir()
        return 0, 0, None

    def rename(path, target, rename=Path.rename):
        if path.name == "new":
            raise KeyboardInterrupt
        return rename(path, target)

    (tmp_path / "served").mkdir()
    (tmp_path / "served/maxpoolbert.json").write_text("earlier")
    monkeypatch.setattr(exporting.exported, "require_packages", lambda *_: None)
    monkeypatch.setattr(exporting, "_write", write)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        exporting.export(save(tmp_path / "model"), tmp_path / "served")
    assert (tmp_path / "served/maxpoolbert.json").read_text() == "earlier"


@pytest.mark.parametrize(
    ("room", "options"),
    [(0, {}), (0.5, {}), (1.5, {"save_steps": 2, "recipe": "standard"})],
    ids=["marker", "weights", "optimizer"],
)
def test_a_full_disk_stops_a_run_and_keeps_the_last_model(room, options, train, reviews, tmp_path):
    folder = save(tmp_path / "out")
    before = contents(folder)

    def fill():
        sys.stdout = sys.stderr = io.StringIO()  # The limit would apply to the file that captures them.
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(room * len(before["model.safetensors"])),) * 2)
        train(reviews, overwrite_output_dir=True, **options)

    outcome = Child(fill).outcome()
    assert outcome.startswith(f"Cannot write to {folder}: the disk is full"), outcome
    assert contents(folder) == before
    assert not list(folder.glob(".partial-*"))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_a_full_disk_keeps_the_earlier_predictions(suffix, reviews, tmp_path):
    model, output = save(tmp_path / "model"), tmp_path / f"answers.{suffix}"
    output.write_text("earlier")

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        predict_to_file(model, reviews, output)

    assert Child(fill).outcome().startswith(f"Cannot write {output}: ")
    assert output.read_text() == "earlier"


def test_a_read_only_folder_is_refused_before_any_work():
    def write_as_a_user(folder):
        if os.getuid() == 0:  # Permissions do not bind root.
            os.setuid(65534)
        assert not list(folder.iterdir())
        for output in (folder, folder / "new/model"):
            with pytest.raises(UserError, match=f"{folder} is read-only. Choose another --output_dir"):
                run.train("unread.csv", output_dir=output)
        with pytest.raises(UserError, match="permission denied"):
            predict_to_file("unread", ["good"], folder / "answers.csv")

    with tempfile.TemporaryDirectory() as name:  # Other users cannot enter pytest's folders.
        Path(name).chmod(0o555)
        assert Child(lambda: write_as_a_user(Path(name))).outcome() == "finished"


def test_a_model_that_another_run_finishes_meanwhile_is_not_replaced(train, reviews, tmp_path, monkeypatch):
    prepare_trainer, rival = run.prepare_trainer, {}

    def prepare_as_a_rival_finishes(plan):
        rival.update(contents(save(tmp_path / "out")))
        return prepare_trainer(plan)

    monkeypatch.setattr(run, "prepare_trainer", prepare_as_a_rival_finishes)
    with pytest.raises(UserError, match="Another run changed"):
        train(reviews)
    assert contents(tmp_path / "out") == rival


def test_truncated_weights_get_one_line_from_every_command(train, reviews, backbone, tmp_path):
    model, stock = save(tmp_path / "model"), shutil.copytree(backbone, tmp_path / "stock")
    for folder in (model, stock):
        truncate(folder / "model.safetensors")
    for command in (
        lambda: predict(model, ["good"]),
        lambda: push(model),
        lambda: train(reviews, model_name_or_path=model),
        lambda: train(reviews, model_name_or_path=stock),
    ):
        with pytest.raises(UserError, match=r"cut short or damaged\. Copy it again"):
            command()


def test_a_checkpoint_with_a_truncated_file_is_passed_over(train, reviews):
    folder = train(reviews, max_steps=3, save_steps=1).output_dir
    truncate(folder / "checkpoint-3/model.safetensors")
    truncate(folder / "checkpoint-2/optimizer.pt")
    assert OutputFolder(folder).checkpoint_to_resume("", asked=True, may_discard=False) == str(folder / "checkpoint-1")


@pytest.mark.parametrize("dying", [0, 1])
def test_when_one_of_two_processes_dies_the_other_stops_and_both_resume(dying, train, reviews, tmp_path):
    folder = save(tmp_path / "out")
    before = contents(folder)

    def work(rank, port, dies):
        def die(self, args, state, control, **_):
            if state.global_step == 3:
                signal.raise_signal(signal.SIGKILL)

        if dies:
            StopOnNan.on_step_begin = die
        world = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
        os.environ |= {name: str(value) for name, value in world.items()} | {"MASTER_ADDR": "127.0.0.1"}
        train(reviews, max_steps=6, save_steps=2, recipe="standard", overwrite_output_dir=True)

    def launch(dying):
        port = free_port()
        children = [Child(lambda rank=rank: work(rank, port, rank == dying)) for rank in (0, 1)]
        return [child.outcome() for child in children]

    outcomes = launch(dying)
    assert outcomes[dying] == "killed"
    assert outcomes[1 - dying].startswith("Another process of this run stopped")
    assert contents(folder) == before
    written = (folder / "checkpoint-2/model.safetensors").stat().st_mtime_ns
    assert launch(None) == ["finished", "finished"]
    assert (folder / "checkpoint-2/model.safetensors").stat().st_mtime_ns == written
    assert_close(load_file(folder / "model.safetensors"), load_file(folder / "checkpoint-6/model.safetensors"))


def test_two_launchers_with_their_own_disks_train_the_model_of_one_process(train, glue_dir, tmp_path):
    start = tiny.save_backbone(tmp_path / "start", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    Classifier.from_backbone(start, classifier_dropout=0).save_pretrained(start)
    settings = {"model_name_or_path": start, "task_name": "rte", "data_dir": glue_dir, "recipe": "standard"}
    settings |= {"max_train_samples": 32, "optim": "sgd", "learning_rate": 0.1, "max_steps": 3, "save_steps": 2}
    meeting = flags(nnodes=2, nproc_per_node=1, master_addr="127.0.0.1", master_port=free_port())

    def launch(node):
        launcher = ["-m", "torch.distributed.run", *meeting, "--node_rank", node]
        return python(*launcher, RUN_GLUE, *flags(output_dir=tmp_path / str(node), bf16=False, **settings), timeout=300)

    with ThreadPoolExecutor() as threads:
        first, second = threads.map(launch, (0, 1))
    one = train(**settings)
    assert "processes 2" in first.stderr
    assert f"accuracy {one.scores['eval_accuracy']:.4f}" in first.stdout
    assert "accuracy" not in second.stdout
    assert not model_files(tmp_path / "1")
    weights = load_file(tmp_path / "0/model.safetensors")
    assert_close(weights, load_file(one.output_dir / "model.safetensors"))
    assert not torch.allclose(
        weights["classifier.key.weight"], load_file(start / "model.safetensors")["classifier.key.weight"]
    )


def test_a_model_sharded_by_fsdp_saves_its_own_code(tmp_path):
    def save_sharded():
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        model = fully_shard(tiny.classifier(), mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
        model.save_pretrained(tmp_path / "sharded", state_dict=whole)  # As Trainer writes a checkpoint.

    assert Child(save_sharded).outcome() == "finished"
    tiny.classifier().save_pretrained(tmp_path / "plain")
    assert contents(tmp_path / "sharded") == contents(tmp_path / "plain")
    assert len(list((tmp_path / "sharded").iterdir())) == len(contents(tmp_path / "plain"))
