"""Errors that the user can fix. The CLI prints them without a traceback."""

RESTART_EXIT_CODE = 42  # The exit code after a stall or a lost peer. GKE restarts on it.


class BertjaxError(Exception):
    """The message says what is wrong, where, and how to fix it."""

    exit_code = 2


class ConfigError(BertjaxError, ValueError):
    """A config field or an argument is invalid."""


class DataError(BertjaxError, ValueError):
    """A corpus, vocabulary, token store, model or run directory is missing, corrupt or incompatible."""


class TrainingError(BertjaxError, RuntimeError):
    """Training started but cannot continue."""

    exit_code = 1


class StorageUnavailableError(TrainingError):
    """A disk or bucket is unreachable. Its contents may be intact."""

    exit_code = RESTART_EXIT_CODE


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped a run, after it saved a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number  # The shell's convention, which schedulers take as a reason to restart.
