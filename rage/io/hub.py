"""Download files from the Hugging Face Hub. A model name is "repo_id" or "repo_id@revision"."""

import contextlib
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm


def download_files(model_name: str, patterns: list[str]) -> Path:
    """Download the files that match the glob `patterns` from the Hub repository `model_name`.

    Returns:
        The snapshot directory in the Hub cache. Its name is the commit hash.
    """
    repo_id, revision = _parse_model_name(model_name)
    with _translate_hub_errors(model_name):
        snapshot_directory = huggingface_hub.snapshot_download(
            repo_id, revision=revision, allow_patterns=patterns, tqdm_class=_DownloadProgressBar
        )
    return Path(snapshot_directory)


def list_files(model_name: str) -> list[str]:
    """Return the paths of all files in the Hub repository `model_name`."""
    repo_id, revision = _parse_model_name(model_name)
    with _translate_hub_errors(model_name):
        return huggingface_hub.list_repo_files(repo_id, revision=revision)


def _parse_model_name(model_name: str) -> tuple[str, str | None]:
    """Split "repo_id@revision" into the repository id and the revision, which is None if it is omitted."""
    repo_id, _, revision = model_name.partition("@")
    return repo_id, revision or None


class _DownloadProgressBar(tqdm):
    """A transient progress bar that is visible only while there are bytes to download."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"leave": False})

    def display(self, *args: Any, **kwargs: Any) -> bool:
        """Draw the bar only if it counts a nonzero total of bytes, and return whether it was drawn."""
        if self.unit != "B" or not self.total:
            return False
        return bool(super().display(*args, **kwargs))


@contextlib.contextmanager
def _translate_hub_errors(model_name: str) -> Iterator[None]:
    """Convert a failed Hub request for `model_name` to a one-line ValueError."""
    try:
        yield
    except Exception as error:  # The HTTP library, and therefore its exception types, differ between releases.
        if isinstance(error, OSError) and error.errno:  # A local error, such as a full disk.
            raise
        # After an HTTP error the client tries its cache, and raises a cache miss with the HTTP error as its cause.
        root_error = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        raise ValueError(_format_hub_error(model_name, root_error)) from None


def _format_hub_error(model_name: str, error: BaseException) -> str:
    """Return a one-line message with the cause of `error`, raised by a request for `model_name`, and its remedy."""
    repo_id, revision = _parse_model_name(model_name)
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
    if isinstance(error, errors.GatedRepoError):
        return f"{repo_id} is gated: accept its terms on the Hugging Face Hub, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo_id} has no revision {revision or 'main'!r}; expected a branch, a tag or a commit after the @"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == HTTPStatus.NOT_FOUND:
        return f"unknown model {model_name!r}: expected a local directory or a Hub repository that you can read"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"the Hugging Face Hub denied access to {repo_id} (HTTP {status}); check your token: `hf auth login`"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"too many requests to the Hugging Face Hub (HTTP 429) for {model_name}; wait, or run `hf auth login`"
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return f"server error at the Hugging Face Hub (HTTP {status}), and {model_name} is not cached; retry later"
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        return f"cannot reach the Hugging Face Hub, and {model_name} is not in its cache"
    return f"cannot download {model_name}: {error}"
