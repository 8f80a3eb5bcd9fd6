"""Finds a model's files, on disk or on the Hugging Face hub."""

import functools
import re
from pathlib import Path
from typing import Any

from bertjax.core.errors import DataError

_HUB_NAME_PATTERN = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.txt)(?<!\.json)(?<!\.model)")
_NAME_ADVICE = "Check the path, or give a hub name such as google-bert/bert-base-uncased."
_LOGIN_ADVICE = "set HF_TOKEN or run `hf auth login`"
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60
# By hub name, the cached snapshot of the commit that it first resolved to, so that a model's files belong together.
_snapshots: dict[str, Path] = {}


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME_PATTERN.fullmatch(name)) and not Path(name).exists()


def resolve_model_directory(name: str, patterns: list[str]) -> Path:
    """`name` if it is a directory, else a cached download of that hub model's files that match `patterns`.

    Without the hub, the download may be partial. Test for an optional file with `has_file`.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise DataError(f"{name} is a file. Pass the directory that contains the model, or a hub name.")
    if not is_hub_name(name):
        raise DataError(f"There is no file or folder {name}. {_NAME_ADVICE}")

    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class DelayedProgressBar(tqdm):
        """Shown only for a download that takes more than one second."""

        __init__ = functools.partialmethod(tqdm.__init__, delay=1, leave=False)  # type: ignore[assignment]

        def refresh(self, *args: Any, **options: Any) -> None:  # A new description would show it despite the delay.
            if not self.disable and self.format_dict["elapsed"] >= self.delay:
                super().refresh(*args, **options)

    # These environment variables override the client's arguments, and overflow its socket timeout beyond 24 days.
    for variable in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, variable, min(getattr(constants, variable), _MAX_TIMEOUT_SECONDS))
    revision = _snapshots[name].name if name in _snapshots else None
    try:
        _snapshots[name] = Path(
            snapshot_download(name, allow_patterns=patterns, revision=revision, tqdm_class=DelayedProgressBar)
        )
    except IncompleteSnapshotError as error:
        raise DataError(f"The cached copy of {name} is incomplete. {_describe_failure(name, error)}") from error
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        summary = f"Cannot download all of {name}." if revision else f"There is no local directory {name}."
        raise DataError(f"{summary} {_describe_failure(name, error)}") from error
    return _snapshots[name]


def has_file(path: Path) -> bool:
    """Whether a model has the file `path`, which is on disk if so.

    Raises:
        DataError: `path` is missing from a hub snapshot, and neither the cache nor the hub says whether it exists.
    """
    if path.is_file():
        return True
    name = next((name for name, snapshot in _snapshots.items() if path.is_relative_to(snapshot)), None)
    if name is None:
        return False
    filename = path.relative_to(_snapshots[name]).as_posix()
    if _is_in_repository(name, filename):
        resolve_model_directory(name, [filename])
    return path.is_file()


def _is_in_repository(name: str, filename: str) -> bool:
    from huggingface_hub import _CACHED_NO_EXIST, get_cached_repo_tree, model_info, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    snapshot = _snapshots[name]
    try:
        return any(file.path == filename for file in get_cached_repo_tree(name, revision=snapshot.name))
    except CachedRepoTreeNotFoundError:  # transformers downloads single files, and caches no file list.
        if try_to_load_from_cache(name, filename, revision=snapshot.name) is _CACHED_NO_EXIST:
            return False
    try:
        return any(file.rfilename == filename for file in model_info(name, revision=snapshot.name).siblings or ())
    except Exception as error:
        raise DataError(
            f"The cached copy of {name} may be incomplete: it lacks {filename}, which would change the results. "
            f"{_describe_failure(name, error)} If the model has no such file, you can also give a copy of {snapshot}."
        ) from error


def _describe_failure(name: str, error: BaseException) -> str:
    """The cause of a failed request, and its remedy."""
    from huggingface_hub import constants, errors

    # LocalEntryNotFoundError only means that the fallback to the cache failed too.
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE forbids downloads from the Hugging Face hub. Unset it, and run once with network access."
    if isinstance(error, errors.HFValidationError):
        return f"It is not a valid hub name. {_NAME_ADVICE}"
    if isinstance(error, errors.HfHubHTTPError):
        return _describe_http_error(name, error)
    detail = f"{type(error).__name__}: {error}"
    if isinstance(error, errors.HTTPError | ConnectionError | TimeoutError):
        return f"The hub at {constants.ENDPOINT} is unreachable ({detail}). Check the network and its proxy settings."
    if isinstance(error, OSError) and error.errno:
        return f"Cannot write to the cache {constants.HF_HUB_CACHE} ({detail}). Repair it, or change HF_HUB_CACHE."
    return f"The Hugging Face client failed ({detail})."


def _describe_http_error(name: str, error: Any) -> str:
    from huggingface_hub import constants, errors

    status, has_token = error.response.status_code, "authorization" in error.response.request.headers
    if isinstance(error, errors.GatedRepoError):
        return f"The hub model is gated. Request access at {constants.ENDPOINT}/{name}, then {_LOGIN_ADVICE}."
    if isinstance(error, errors.DisabledRepoError):
        return "The hub has disabled this model. Choose another."
    if status == 401 and has_token:
        return f"The hub rejected the access token (HTTP 401). With a valid one, {_LOGIN_ADVICE}."
    if status == 401:  # Without a token, the hub answers both cases alike.
        return (
            "The hub model is private or does not exist, and no access token was sent (HTTP 401). "
            f"If it is private, {_LOGIN_ADVICE}. {_NAME_ADVICE}"
        )
    if status == 404:
        scope = " that the access token may read" if has_token else ""
        return f"The hub has no model of that name{scope} (HTTP 404). {_NAME_ADVICE}"
    if status == 403:
        return "The hub, or a proxy, denied access (HTTP 403). Check the name and the access token's permissions."
    if status == 429:
        return "The hub's rate limit was reached (HTTP 429). Try again later."
    return f"The hub at {constants.ENDPOINT} answered with HTTP {status}. Try again later."
