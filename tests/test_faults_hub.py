"""A Hub that fails, moves on or is out of reach, and repositories whose files could run code."""

import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import datasets
import huggingface_hub
import pytest
import tiny
import torch
import toy_data
from loopback_hub import Fault, LoopbackHub
from safetensors.torch import load_file
from torch.testing import assert_close

from maxpoolbert import MaxPoolBertForSequenceClassification as Classifier
from maxpoolbert import UserError, load_adapter, predict, push
from maxpoolbert.data.own import hub_tables
from maxpoolbert.training.folder import OutputFolder

COMMIT, UPLOAD = "POST .*/commit/", "PUT /lfs/"


@pytest.fixture
def hub(tmp_path):
    with LoopbackHub() as server, server.in_this_process(tmp_path / "home"):
        yield server


@pytest.fixture
def model(tmp_path):
    tiny.classifier().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def no_unpickling(monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("A pickle was loaded."))


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def weights_to_pickle(source, target):
    torch.save(load_file(source), target)
    source.unlink()


@pytest.mark.parametrize(
    ("request_", "answer", "message"),
    [
        (COMMIT, 401, "answered 401"),
        (COMMIT, 429, "answered 429"),
        (COMMIT, "drop", ""),
        (UPLOAD, 500, "answered 500"),
        (UPLOAD, "drop", ""),
    ],
)
def test_a_push_that_keeps_failing_leaves_the_last_model_on_the_hub(request_, answer, message, hub, model, backbone):
    repository = hub.add_repo("someone/model", backbone, private=True)
    hub.faults = [Fault(request_, answer)]
    with pytest.raises(UserError, match=f"^The push failed: .*{message}.*Push it again with: [^\n]*$"):
        push(model, hub_token=hub.token)
    assert len(repository.commits) == 1


@pytest.mark.parametrize(
    ("request_", "answer"), [("repos/create", 500), (UPLOAD, "drop"), (COMMIT, 429), (COMMIT, "drop"), (COMMIT, "mute")]
)
def test_a_push_outlasts_a_passing_fault_and_commits_once(request_, answer, hub, model):
    hub.faults = [Fault(request_, answer, times=1)]
    push(model, hub_token=hub.token)
    [files] = hub.repos["someone/model"].commits
    assert files == {path.name: path.read_bytes() for path in model.iterdir()}
    assert not hub.faults[0].times


@pytest.mark.parametrize("status", [401, 429, 500])
@pytest.mark.parametrize("request_", [".", "safetensors$", "tokenizer_config"])
def test_a_failed_download_gives_the_hubs_answer(request_, status, hub, model, train, reviews):
    hub.add_repo("someone/model", model)
    hub.faults = [Fault(request_, status)]
    for command in (
        lambda: predict("someone/model", ["good"]),
        lambda: train(reviews, model_name_or_path="someone/model"),
    ):
        with pytest.raises(UserError, match=f"someone/model: the Hub answered {status}[^\n]*$"):
            command()
    hub.faults = [Fault(request_, 500, times=2)]
    assert predict("someone/model", ["good"]) == predict(model, ["good"])


@pytest.mark.parametrize("answer", ["drop", 429, 500])
def test_a_cached_model_needs_no_hub(answer, hub, model):
    hub.add_repo("someone/model", model)
    expected = predict("someone/model", ["good"])
    hub.faults, hub.requests = [Fault(".", answer)], []
    assert predict("someone/model", ["good"]) == expected
    assert len(hub.requests) == 1


def test_a_tokenizer_needs_only_its_vocabulary(hub, train, reviews, backbone):
    repository = hub.add_repo("someone/tiny", backbone)
    files = {name: data for name, data in repository.commits[0].items() if "tokenizer" not in name}
    repository.commit(files | {"vocab.txt": "\n".join(tiny.VOCABULARY).encode()})
    assert train(reviews, model_name_or_path="someone/tiny", max_steps=1).scores["eval_accuracy"] > 0.9


def test_an_uncached_model_fails_at_once_without_a_network(hub, train, reviews):
    hub.faults = [Fault(".", "drop")]
    with pytest.raises(UserError, match="neither a folder nor in the download cache, and the Hub cannot be reached"):
        train(reviews, model_name_or_path="someone/tiny")
    assert len(hub.requests) == 1


def test_a_run_and_its_adapter_keep_to_one_commit(hub, train, reviews, backbone, tmp_path, monkeypatch):
    repository = hub.add_repo("someone/tiny", backbone, private=True)
    first = repository.branches["stable"] = repository.branches["main"]
    other = tiny.save_backbone(tmp_path / "other", hidden_size=16)
    repository.commit({path.name: path.read_bytes() for path in other.iterdir()})
    begin = OutputFolder.begin

    def begin_as_the_branch_moves(*args, **kwargs):
        repository.branches["stable"] = repository.branches["main"]
        begin(*args, **kwargs)

    monkeypatch.setattr(OutputFolder, "begin", begin_as_the_branch_moves)
    flags = {"model_name_or_path": "someone/tiny", "token": hub.token, "cache_dir": tmp_path / "cache"}
    folder = train(reviews, model_revision="stable", use_lora=True, **flags).output_dir
    assert json.loads((folder / "adapter/maxpoolbert_adapter.json").read_text())["revision"] == first
    assert not (tmp_path / "home/hub").exists()
    merged = Classifier.from_pretrained(folder)
    inputs = tiny.batch(merged)
    assert_close(load_adapter(folder, token=hub.token)(**inputs).logits, merged(**inputs).logits, atol=1e-3, rtol=0)
    with pytest.raises(UserError, match="stabel is not a valid git identifier"):
        train(reviews, model_revision="stabel", output_dir=tmp_path / "second", **flags)


@pytest.mark.parametrize("route", ["plain", "config", "index", "adapter"])
@pytest.mark.parametrize("kind", ["backbone", "model"])
def test_no_pickled_weights_are_loaded_or_sent_for_conversion(route, kind, hub, request, tmp_path, no_unpickling):
    folder = shutil.copytree(request.getfixturevalue(kind), tmp_path / "clone")
    weights = folder / "model.safetensors"
    names = list(load_file(weights))
    if route in ("config", "adapter"):
        torch.save(load_file(weights), folder / "adapter_model.bin")
    else:
        weights_to_pickle(weights, folder / "pytorch_model.bin")
    if route == "config":
        update_json(folder / "config.json", transformers_weights="adapter_model.bin")
    if route == "index":
        index = {"metadata": {}, "weight_map": dict.fromkeys(names, "pytorch_model.bin")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if route == "adapter":
        (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "someone/base"}')
    hub.add_repo("someone/pickled", folder)
    for name in ("someone/pickled", folder):
        for load in [Classifier.from_backbone, *[lambda name: predict(name, ["good"])] * (kind == "model")]:
            with pytest.raises(
                ValueError, match="holds an adapter" if route == "adapter" else "no weights in safetensors"
            ):
                load(name)
    # A conversion starts with a look at the repository's pull requests.
    assert not [path for _, path in hub.requests if path.endswith(".bin") or "discussions" in path or "commits" in path]
    assert all(path.startswith("/") for _, path in hub.requests)


@pytest.mark.parametrize("subfolder", ["", "inner"])
def test_sharded_safetensors_beside_a_pickle_load(subfolder, hub, backbone, tmp_path, no_unpickling):
    source = Classifier.from_backbone(backbone).backbone
    source.save_pretrained(tmp_path / "both" / subfolder, max_shard_size="50KB")
    torch.save(source.state_dict(), tmp_path / "both" / subfolder / "pytorch_model.bin")
    hub.add_repo("someone/both", tmp_path / "both")
    for offline in (False, True):
        loaded = Classifier.from_backbone("someone/both", subfolder=subfolder, local_files_only=offline)
        assert_close(loaded.backbone.state_dict(), source.state_dict())


def test_no_pickle_is_loaded_from_a_downloaded_adapter_or_checkpoint(hub, train, reviews, tmp_path, no_unpickling):
    folder = train(reviews, use_lora=True, save_steps=4, output_dir=tmp_path / "run").output_dir
    weights_to_pickle(folder / "adapter/adapter_model.safetensors", folder / "adapter/adapter_model.bin")
    hub.add_repo("someone/run", folder)
    for name in ("someone/run", folder):
        with pytest.raises(UserError, match=r"adapter_model\.safetensors"):
            load_adapter(name)

    downloads = [
        huggingface_hub.snapshot_download("someone/run", local_dir=place) for place in (None, tmp_path / "copy")
    ]
    if shutil.which("git"):
        subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
        assert OutputFolder(folder).checkpoint_to_resume("", asked=True, may_discard=False)  # A project's own run.
        subprocess.run(["git", "add", "-f", "."], cwd=folder, check=True)
        downloads.append(folder)
    for download in downloads:
        with pytest.raises(UserError, match="part of a downloaded repository"):
            train(reviews, use_lora=True, resume_from_checkpoint=Path(download, "checkpoint-4"))


def test_a_dataset_that_can_hold_pickles_is_refused(hub, tmp_path, no_unpickling):
    (tmp_path / "data").mkdir()
    torch.save(torch.ones(1), tensor := io.BytesIO())
    with tarfile.open(tmp_path / "data/train.tar", "w") as archive:
        member = tarfile.TarInfo("0.pth")
        member.size = tensor.tell()
        archive.addfile(member, io.BytesIO(tensor.getvalue()))
    hub.add_repo("someone/tensors", tmp_path / "data", repo_type="dataset")
    with pytest.raises(UserError, match="can hold pickles"):
        hub_tables("someone/tensors", None, {})


def test_a_hub_csv_keeps_labels_that_look_missing_online_and_offline(hub, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    toy_data.write_csv(tmp_path / "data/train.csv", [{"text": "good", "label": name} for name in ("None", "NA", "")])
    hub.add_repo("someone/table", tmp_path / "data", repo_type="dataset")
    for offline in (False, True):
        for settings in (datasets.config, huggingface_hub.constants):
            monkeypatch.setattr(settings, "HF_HUB_OFFLINE", offline)
        assert hub_tables("someone/table", None, {})["train"]["label"][:] == ["None", "NA", None]
    monkeypatch.undo()  # Before the Hub's own settings are undone.


@pytest.mark.parametrize("changes", [{"model_type": "own_bert"}, {"num_hidden_layers": 5}, {}], ids=str)
def test_a_backbones_own_model_code_never_runs(changes, train, reviews, backbone, tmp_path):
    folder = shutil.copytree(backbone, tmp_path / "own")
    (folder / "own.py").write_text("raise SystemExit('The backbone ran code.')")
    update_json(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"}, **changes)
    if changes:
        with pytest.raises(UserError, match=r"needs model code from its own repository.* even with trust_remote_code"):
            train(reviews, model_name_or_path=folder, trust_remote_code=True)
    else:  # transformers has since taken the architecture in.
        assert "own.Model" not in Classifier.from_backbone(folder).config.to_json_string()


def test_a_tokenizers_own_code_runs_only_when_asked(train, reviews, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(backbone, tmp_path / "own")
    (folder / "own.py").write_text("raise RuntimeError('The tokenizer ran code')")
    update_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    with pytest.raises(UserError, match="The tokenizer ran code"):
        train(reviews, model_name_or_path=folder, trust_remote_code=True)
    assert predict(train(reviews, model_name_or_path=folder).output_dir, ["good"])
