"""Errors that the user can put right. Any other exception is a bug and keeps its traceback."""


class DFlashError(Exception):
    """A mistake in the input or the set-up. The message names the cause and the remedy."""


class RequestError(DFlashError):
    """One request cannot be served. `field` names the setting at fault, if one is."""

    def __init__(self, message: str, field: str | None = None, unquoted: str | None = None) -> None:
        """A message that quotes the request also comes `unquoted`, for logs."""
        super().__init__(message)
        self.field, self.unquoted = field, unquoted


class PromptTooLongError(RequestError):
    """Clients shorten their history when they recognise this one."""


class BusyError(DFlashError):
    """The request is fine, but the queue is full or the engine is closing."""


class SettingError(DFlashError):
    """A flag or an argument is at fault, so no other backend is tried."""
