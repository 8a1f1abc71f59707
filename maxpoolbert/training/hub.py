"""Pushes a model to the Hub: its own files in one commit, and nothing else from its folder."""

import json
import os
import re
import shlex
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.utils import httpx

from maxpoolbert.errors import UserError, explained, http_status
from maxpoolbert.files import whole_model_in
from maxpoolbert.training.folder import ADAPTER_FOLDER, ADAPTER_RECORD, is_model_file, model_files
from maxpoolbert.training.resuming import has_whole_weights

_LOG_IN = "Run `hf auth login` with a token that may write, or set HF_TOKEN."
_RETRY_SECONDS = (2, 10)


def _retried[Result](call: Callable[[], Result]) -> Result:
    """huggingface_hub retries the upload of a file, but neither the commit nor the calls that prepare a repository."""
    for seconds in _RETRY_SECONDS:
        try:
            return call()
        except httpx.HTTPError as error:
            status = http_status(error)
            if status is not None and status != 429 and status < 500:
                raise
        time.sleep(seconds)
    return call()


class HubRepository:
    def __init__(self, name: str, *, private: bool, token: str | None = None, revision: str | None = None) -> None:
        """Creates the repository and checks that it can be written to."""
        if not (token or get_token()):
            raise UserError(f"A push needs a Hub token. {_LOG_IN}")
        self.api, self.revision = HfApi(token=token), revision
        with explained(f"Cannot push to {name}", f"Check --hub_model_id and the network. {_LOG_IN}"):
            url = _retried(lambda: self.api.create_repo(name, private=private, exist_ok=True))
            self.name, self.url = url.repo_id, url.url
            # `create_repo` accepts an existing repository without the right to write.
            _retried(lambda: self.api.auth_check(self.name, write=True))
            self.is_private = _retried(lambda: self.api.model_info(self.name)).private
            if private and not self.is_private:
                raise UserError(
                    f"{self.name} exists and is public, and this model would be private. "
                    "Choose another --hub_model_id, or add --hub_private_repo false."
                )
            if revision is not None:
                _retried(lambda: self.api.create_branch(self.name, branch=revision, exist_ok=True))

    def upload_model(self, folder: Path, message: str) -> None:
        # If only the answer was lost, the next try finds nothing changed and makes no second commit.
        _retried(lambda: self._commit_model(whole_model_in(folder), message))

    def _commit_model(self, folder: Path, message: str) -> None:
        names = model_files(folder)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            CommitOperationAdd(name, self._without_local_paths(folder / name)) for name in names
        ]
        earlier = self.api.list_repo_files(self.name, revision=self.revision)
        # An earlier model's adapter or vocabulary would otherwise be loaded with this one.
        operations += [CommitOperationDelete(name) for name in earlier if is_model_file(name) and name not in names]
        self.api.create_commit(self.name, operations, commit_message=message, revision=self.revision)

    def upload_checkpoint(self, folder: Path, path_in_repo: str) -> None:
        self.api.upload_folder(
            repo_id=self.name,
            folder_path=folder,
            path_in_repo=path_in_repo,
            revision=self.revision,
            ignore_patterns="training_args.bin",  # It holds local paths, and resuming does not read it.
        )

    def push(self, folder: Path) -> None:
        again = ["maxpoolbert", "push", str(folder), "--hub_model_id", self.name]
        again += [] if self.is_private else ["--hub_private_repo", "false"]
        again += ["--hub_revision", self.revision] if self.revision else []
        with explained("The push failed", f"The model is safe in {folder}. Push it again with: {shlex.join(again)}"):
            self.upload_model(folder, "Upload the model")

    def _without_local_paths(self, path: Path) -> Path | bytes:
        if path.name == "README.md":  # Its usage snippet names the repository in place of the folder.
            line = f"name = {json.dumps(self.name)}".encode()
            return re.sub(rb'(?m)^name = ".*"(?=\r?$)', lambda _: line, path.read_bytes(), count=1)
        if (
            path.name == ADAPTER_RECORD
            and Path((record := json.loads(path.read_bytes()))["backbone"] or "").is_absolute()
        ):
            return json.dumps(record | {"backbone": None}, indent=2).encode()
        return path


def push(
    folder: str | os.PathLike[str],
    hub_model_id: str | None = None,
    *,
    hub_private_repo: bool = True,
    hub_revision: str | None = None,
    hub_token: str | None = None,
) -> str:
    """Pushes a saved model, to a private repository unless told otherwise, and returns its address."""
    path = Path(folder).expanduser()
    model = whole_model_in(path)
    if "config.json" not in model_files(model) or not any(model.glob("model*.safetensors")):
        raise UserError(f"{folder} holds no model. Name the --output_dir of a finished run.")
    if not all(map(has_whole_weights, (model, model / ADAPTER_FOLDER))):
        raise UserError(f"A weights file in {folder} is cut short or damaged. Copy it again, or train again.")
    name = hub_model_id or path.resolve().name
    repository = HubRepository(name, private=hub_private_repo, token=hub_token, revision=hub_revision)
    repository.push(path)
    return repository.url
