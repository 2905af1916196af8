"""The host's count of the taps that wait for the drafter on the device."""

from collections.abc import Callable


class WaitingTaps:
    """An upper bound for each slot. It is exact once the host has read every round that it has launched."""

    def __init__(self, slots: int) -> None:
        # For each slot, what each round has added. Until a round is read, that is the most that it can add.
        self._added: list[dict[object, int]] = [{} for _ in range(slots)]
        self._unread: set[object] = set()

    def most(self, slots: slice) -> int:
        return max(sum(added.values()) for added in self._added[slots])

    def expect(self, most_tokens: list[int], drafted: bool) -> Callable[[list[int]], None]:
        """Count a round over the first slots, and give the function that takes its real counts.

        A round that has `drafted` took the earlier taps along.
        """
        if drafted:
            self.clear(slice(len(most_tokens)))
        this_round, by_slot = object(), self._added[: len(most_tokens)]
        self._unread.add(this_round)
        for added, most in zip(by_slot, most_tokens, strict=True):
            if most:
                added[this_round] = most

        def settle(counts: list[int]) -> None:
            self._unread.remove(this_round)
            for added, count in zip(by_slot, counts, strict=True):
                if added.pop(this_round, 0) and count:
                    added[this_round] = count

        return settle

    def add_one(self, slot: int) -> None:
        """Count a tap that a prefill step has left."""
        self._added[slot][object()] = 1

    def expect_none(self, slot: int) -> None:
        """Note that the slot has emitted nothing in the unread rounds."""
        for unread in self._unread:
            self._added[slot].pop(unread, None)

    def clear(self, slots: slice) -> None:
        for added in self._added[slots]:
            added.clear()

    def swap(self, first: int, second: int) -> None:
        self._added[first], self._added[second] = self._added[second], self._added[first]
