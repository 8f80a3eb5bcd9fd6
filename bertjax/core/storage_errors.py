"""Distinguishes transient storage errors from permanent ones.

gcsfs and TensorStore retry each request with backoff, so an error that reaches bertjax is not retried in the process.
"""

import contextlib
import re
from collections.abc import Iterator

from bertjax.core.errors import BertjaxError, StorageUnavailableError
from bertjax.core.files import PathLike, is_remote

# TensorStore gives its status only in the message, and Orbax forwards another thread's or host's error as text.
_TRANSIENT_MESSAGE = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|PERMISSION_DENIED|UNAUTHENTICATED|Forbidden|Cannot connect"
    r"|INTERNAL: Error (reading|writing)|retry attempts failed|Server disconnected|, (408|429|50[0-4])$"
)
# The base classes of gcsfs's connection, credential and upload errors, by name because those libraries are optional.
_TRANSIENT_CLASSES = {"ClientError", "RequestException", "RefreshError", "TransportError", "ChecksumError"}


def is_transient_error(error: BaseException | None) -> bool:
    """Whether `error` or its cause is a failure of the connection, the server or the credentials."""
    if error is None:
        return False
    status = getattr(error, "code", None)
    return (
        isinstance(error, ConnectionError | TimeoutError | PermissionError)
        or any(base.__name__ in _TRANSIENT_CLASSES for base in type(error).__mro__)
        or (isinstance(status, int) and (status in (401, 403, 408, 429) or status >= 500))
        or bool(_TRANSIENT_MESSAGE.search(str(error)))
        or is_transient_error(error.__cause__)
    )


@contextlib.contextmanager
def translate_bucket_errors(path: PathLike) -> Iterator[None]:
    """If `path` is in a bucket, convert a transient error to `StorageUnavailableError`, which triggers a restart."""
    try:
        yield
    except StorageUnavailableError:
        raise
    except Exception as error:  # Each storage client has its own exception classes.
        cause = error.__cause__ or error.__context__ if isinstance(error, BertjaxError) else error
        if not (is_remote(path) and is_transient_error(cause)):
            raise
        raise StorageUnavailableError(
            f"Cannot reach {path} now ({type(cause).__name__}: {str(cause)[:200]}). Earlier checkpoints are intact. "
            "Check the connection and the permissions, then run the same command to resume."
        ) from None
