"""A checkpoint takes the installed code only with the user's consent and the same logits."""

import json
import shutil
from pathlib import Path

import pytest
import stored
import tiny
from processes import ROOT

from configuration_maxpoolbert import FORMAT_VERSION
from maxpoolbert import UserError, refreshing
from maxpoolbert.refreshing import refresh

INSTALLED = {path.name: path.read_bytes() for path in ROOT.glob("*_maxpoolbert.py")}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def append(folder, code):
    with (folder / "modeling_maxpoolbert.py").open("a") as file:
        file.write(f"{code}\n")


def assert_refused(folder, message, **options):
    before = contents(folder)
    with pytest.raises(UserError, match=message) as raised:
        refresh(folder, **options)
    assert "\n" not in str(raised.value)
    assert contents(folder) == before


@pytest.fixture
def folder(tmp_path):
    """Its code leaves a file named `ran` beside the folder."""
    folder = shutil.copytree(stored.CHECKPOINT, tmp_path / "model")
    append(folder, f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (folder / "train_maxpoolbert.py").touch()
    return folder


def test_only_the_code_is_replaced_and_only_once(folder):
    rest = {name: data for name, data in contents(folder).items() if name not in INSTALLED}
    assert refresh(folder, trust_remote_code=True).startswith("Refreshed")
    assert (folder.parent / "ran").exists()
    assert contents(folder) == rest | INSTALLED
    assert "already has the installed code" in refresh(folder)


def test_no_code_runs_without_consent(folder):
    assert_refused(folder, "add --trust_remote_code")
    assert not (folder.parent / "ran").exists()


def test_code_that_gives_other_logits_stays(folder):
    append(folder, "MaxPoolBertPreTrainedModel.window_size = 20")  # Short texts still agree.
    assert_refused(folder, "other logits", trust_remote_code=True)


def test_code_that_fails_is_not_rescued_by_the_installed_files(folder):
    (folder / "windows_maxpoolbert.py").write_text("")
    assert_refused(folder, "does not run here", trust_remote_code=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "Upgrade maxpoolbert"),
        ({"auto_map": {"AutoConfig": "mine.Config"}}, "names other code"),
    ],
)
def test_other_configs_are_refused_before_their_code_runs(folder, change, message):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_bytes()) | change))
    assert_refused(folder, message, trust_remote_code=True)
    assert not (folder.parent / "ran").exists()


def test_what_is_no_whole_checkpoint_is_named(folder):
    assert_refused(stored.EXPORT, "no checkpoint at")
    assert_refused(stored.BACKBONE, "not a MaxPoolBERT checkpoint")
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert_refused(folder, "Cannot load the model", trust_remote_code=True)


def test_ctrl_c_between_two_renames_restores_the_old_code(folder, monkeypatch):
    before, replace, calls = contents(folder), Path.replace, []

    def interrupted(source, target):
        calls.append(replace(source, target))
        if len(calls) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        refreshing._replace_code(folder, refreshing._read_code(folder), dict.fromkeys(["new.py", *INSTALLED], b""))
    assert contents(folder) == before


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_sample_suits_every_backbone_and_spans_windows(family):
    model = tiny.classifier(family)
    batches = refreshing._sample_batches(model)
    assert all(model(**batch).logits.isfinite().all() for batch in batches)
    assert batches[-1]["input_ids"].shape[1] > model.window_size
