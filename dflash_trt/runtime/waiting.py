"""The requests that wait for a slot, and the order in which they get one."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress

from dflash_trt.runtime.sequence import Sequence

MUCH_SMALLER = 0.5  # of the prompt tokens of the call that is passed


class WaitingQueue:
    """The oldest request and the smallest take turns, so a crowd of large calls neither holds others up nor starves.

    Any thread may `remove` a request at any time, since each single operation on the dict is atomic.
    """

    def __init__(self) -> None:
        self._sizes: OrderedDict[Sequence, int] = OrderedDict()  # the prompt tokens of each one's whole call
        self._smallest_goes_next = False

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(list(self._sizes))

    def add(self, call: list[Sequence]) -> None:
        self._sizes.update(dict.fromkeys(call, sum(len(sequence.prompt) for sequence in call)))

    def put_back(self, preempted: Sequence) -> None:
        """Queue a request that has lost its slot. Nothing passes it."""
        self._sizes[preempted] = 0
        self._move(preempted, last=False)

    def remove(self, sequence: Sequence) -> None:
        self._sizes.pop(sequence, None)

    def take_turns_after(self, admitted: Sequence, took_the_last_slot: bool) -> None:
        """Choose who comes next. A call's other choices go to the back once there is no slot left for them."""
        if took_the_last_slot:
            for sequence in self:
                if sequence.call is admitted.call and not sequence.generated:
                    self._move(sequence, last=True)
        self._smallest_goes_next = not self._smallest_goes_next
        if self._smallest_goes_next and (waiting := self._with_sizes()):
            (_, first_size), (smallest, size) = waiting[0], min(waiting, key=lambda item: item[1])
            if size < MUCH_SMALLER * first_size:
                self._move(smallest, last=False)

    def _with_sizes(self) -> list[tuple[Sequence, int]]:
        """Listing the dict's items would not be atomic: making their tuples may collect garbage, and switch threads."""
        return [(sequence, size) for sequence in self if (size := self._sizes.get(sequence)) is not None]

    def _move(self, sequence: Sequence, last: bool) -> None:
        with suppress(KeyError):  # it has just been cancelled
            self._sizes.move_to_end(sequence, last)
