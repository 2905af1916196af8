"""Errors that the user can put right. Any other exception is a bug and keeps its traceback."""

from collections.abc import Collection


class DFlashError(Exception):
    """A mistake in the input or the set-up. The message names the cause and the remedy."""


class RequestError(DFlashError):
    """One request cannot be served. `field` names the setting at fault, if one is."""

    def __init__(self, message: str, field: str | None = None, for_log: str | None = None) -> None:
        """Make the error. Its message may quote the request, so a log gets other words, which name only the field."""
        super().__init__(message)
        self.field = field
        self.for_log = for_log or (f"`{field}` is not valid." if field else "The request is not valid.")


class PromptTooLongError(RequestError):
    """Clients shorten their history when they recognise this one."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "prompt", for_log=message)


class BusyError(DFlashError):
    """The request is fine, but the queue is full or the engine is closing."""


class UnwantedError(Exception):
    """Work has been given up, since nobody waits for it any more."""


class SettingError(DFlashError):
    """A flag or an argument is at fault, so no other backend is tried."""


class DiskError(DFlashError):
    """A disk is full or cannot be written, which says nothing about the next start."""


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise SettingError(f"{name} is {value!r}. Choose from {', '.join(choices)}.")


def reason_of(error: BaseException) -> str:
    """Describe any exception in one short line."""
    return f"{error!s:.400}" if isinstance(error, DFlashError) else f"{type(error).__name__}: {error!s:.400}."
