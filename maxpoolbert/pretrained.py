"""What training and prediction share when they open a checkpoint: its commit on the Hub, and its tokenizer."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError
from transformers import AutoTokenizer

from maxpoolbert.errors import UserError


def download_options(
    name: str, revision: str | None = None, *, cache_dir: str | None = None, token: str | None = None
) -> dict[str, Any]:
    """Options for transformers that name one commit, and that read the cache alone while the Hub is out of reach.

    Left to itself, transformers waits without a time limit for a network that drops packets, retries for half a minute
    when there is no network at all, and asks the Hub about a tokenizer that it has cached.
    """
    options: dict[str, Any] = {"revision": revision, "cache_dir": cache_dir, "token": token}
    if Path(name).exists():
        return options
    api, commit = HfApi(token=token), getattr(revision, "resolved", revision)
    try:
        api.model_info(name, revision=commit, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return options | {"revision": api.resolve_revision(name, revision=revision, cache_dir=cache_dir)}
    except HFValidationError:
        raise
    except Exception as error:
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        is_cached = isinstance(try_to_load_from_cache(name, "config.json", cache_dir, commit), str)
        if is_cached and (status is None or status == 429 or status >= 500):
            pinned = api.resolve_revision(name, revision=revision, cache_dir=cache_dir, local_files_only=True)
            return options | {"revision": pinned, "local_files_only": True}
        if status is not None:  # The download retries what may pass, and a mirror may serve files alone.
            return options
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hub cannot be reached"
        raise UserError(
            f"{name} is neither a folder nor in the download cache, and {cause}. Check the name and the network."
        ) from error


def read_tokenizer(name: str, fix: str, *, config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
    """`options` come from `download_options`."""
    if not (Path(name).exists() or options.get("local_files_only")):
        # transformers takes a failed download for a missing file, and would go on with its default settings.
        for file in ("tokenizer_config.json", "tokenizer.json"):
            with suppress(RemoteEntryNotFoundError):
                hf_hub_download(name, file, **options)
    tokenizer = AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=trust_remote_code, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers builds when the files are missing.
        raise UserError(f"{name} has no tokenizer files. {fix}")
    return tokenizer
