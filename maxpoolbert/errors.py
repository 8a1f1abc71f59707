"""The one exception that the command line shows without a traceback, and how libraries' errors become it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# safetensors, tokenizers and torch report the system's errors as text alone, so these are told by their words.
_NO_ROOM = re.compile(
    r"No space left|[Qq]uota exceeded|File too large|[Nn]ot enough (disk )?space"
    r"|PytorchStreamWriter|unexpected pos|iostream error"  # All that torch.save says.
)
_READ_ONLY = re.compile(r"Permission denied|Read-only file system|Access is denied")
_DAMAGED_WEIGHTS = re.compile(r"Error while deserializing header")
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|remote process exited|gloo.*(Read error|Broken pipe)")
_HUB_ANSWERS = {
    401: "the Hub answered 401: the token is missing or not valid, or no public repository has this name",
    403: "the Hub answered 403: the token lacks the right, or the repository's terms are not accepted",
    429: "the Hub answered 429, too many requests, so wait a few minutes",
}


class UserError(ValueError):
    """A mistake that the user can fix. The message is one line and names the fix."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then the one that it was raised from, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def http_status(error: BaseException) -> int | None:
    statuses = (getattr(getattr(cause, "response", None), "status_code", None) for cause in causes(error))
    return next(filter(None, statuses), None)


def _mentions(error: BaseException, words: re.Pattern[str]) -> bool:
    return any(words.search(str(cause)) for cause in causes(error))


def _disk_fault(error: BaseException) -> str | None:
    if http_status(error):  # The Hub has quotas and permissions too.
        return None
    if _mentions(error, _NO_ROOM):
        return "the disk is full, or a quota is reached. Free some space, and repeat the command."
    if _mentions(error, _READ_ONLY):
        return f"{_reason(error)}. Change its permissions, or use another folder."
    return None


def _reason(error: BaseException) -> str:
    """transformers calls any failed download a lost connection, so the Hub's own answer comes first."""
    status = http_status(error) or 0
    if status >= 500:
        return f"the Hub answered {status}, a fault of its own, so try again later"
    first_line = next(filter(str.strip, str(error).splitlines()), type(error).__name__)
    if status == 403 and (said := getattr(error, "server_message", None)):  # It may be about a storage limit.
        return f"the Hub answered 403: {said.strip().splitlines()[0].rstrip('.')}"
    return _HUB_ANSWERS.get(status) or first_line.strip().rstrip(".")


@contextmanager
def explained(failure: str, fix: str = "") -> Iterator[None]:
    """Turns whatever a library raises in the block into one line: what failed, the library's reason, and the fix.

    For calls that read what the user named. The Hub, safetensors and datasets share no base class for their errors.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        advice = _disk_fault(error) or f"{_reason(error)}. {fix}"
        if _mentions(error, _DAMAGED_WEIGHTS):
            advice = "a weights file is cut short or damaged. Copy it again, or delete it from the download cache."
        raise UserError(f"{failure}: {advice}".strip()) from error


@contextmanager
def disk_faults_explained(failure: str) -> Iterator[None]:
    """As `explained`, but only for a full or read-only disk. For long blocks, whose other errors are bugs."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if advice := _disk_fault(error):
            raise UserError(f"{failure}: {advice}") from error
        raise


@contextmanager
def lost_process_explained() -> Iterator[None]:
    """When one process of a run dies, the others would each print a traceback that hides its message."""
    try:
        yield
    except RuntimeError as error:
        if not _mentions(error, _LOST_PEER):
            raise
        raise UserError(
            "Another process of this run stopped, or its machine cannot be reached. See its messages, then repeat "
            "the command on every machine to resume from the last checkpoint."
        ) from error
