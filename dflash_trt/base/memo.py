"""The one cache of small results on disk: timings, hashes and failures."""

from contextlib import suppress
from typing import Generic, TypeVar

from pydantic import BaseModel

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import cache_folder, fingerprint, read_json_object, write_json
from dflash_trt.base.validation import checked

Value = TypeVar("Value", bound=BaseModel)


class Memo(Generic[Value]):
    """One result, filed under all that it depends on. A damaged or read-only cache only means working it out again."""

    def __init__(self, kind: type[Value], *key: object) -> None:
        self._kind, self.path = kind, cache_folder() / "results" / f"{kind.__name__}-{fingerprint(*key)}.json"

    def read(self) -> Value | None:
        with suppress(DFlashError):
            return checked(self._kind, read_json_object(self.path), self.path)
        return None

    def write(self, value: Value) -> Value:
        with suppress(DFlashError):
            write_json(self.path, value.model_dump())
        return value

    def forget(self) -> None:
        with suppress(OSError):
            self.path.unlink()
