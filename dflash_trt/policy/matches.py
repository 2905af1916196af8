"""The host's view of lookup: how often a match of each length has been right, and so what the next one is worth."""

from dataclasses import dataclass, field

from dflash_trt.ops.slots import LONGEST_MATCH

# The evidence that the engine's estimate counts as for one request, and that the first guess counts as for the engine.
PRIOR_TRIES = 8.0
MEMORY = 0.98  # how much of the evidence about a length one more try at that length leaves standing


def _first_guess(length: int) -> float:
    return length / (length + 2.5)


@dataclass
class Tally:
    """By the length of the match, how many next tokens it predicted, and how many rightly."""

    tries: list[float] = field(default_factory=lambda: [0.0] * (LONGEST_MATCH + 1))
    hits: list[float] = field(default_factory=lambda: [0.0] * (LONGEST_MATCH + 1))

    def add(self, length: int, was_right: bool) -> None:
        self.tries[length] = MEMORY * self.tries[length] + 1
        self.hits[length] = MEMORY * self.hits[length] + was_right

    def chance(self, length: int, prior: float) -> float:
        return (self.hits[length] + PRIOR_TRIES * prior) / (self.tries[length] + PRIOR_TRIES)


@dataclass
class Match:
    """One request's present match. It is judged by that request's earlier ones, and less by those of all requests."""

    shared: Tally = field(default_factory=Tally)
    of_request: Tally = field(default_factory=Tally)
    start: int = 0  # where in the request's tokens the continuation begins
    length: int = 0

    def chance_at(self, length: int) -> float:
        """Give the chance that the next token is right, after a match of that length."""
        length = min(length, LONGEST_MATCH)
        return self.of_request.chance(length, self.shared.chance(length, _first_guess(length)))

    def chances(self) -> list[float]:
        """Give that chance for each length. The device looks its own match up there, which may be newer than ours."""
        return [0.0, *map(self.chance_at, range(1, LONGEST_MATCH + 1))]

    def judge(self, text: list[int], emitted: list[int]) -> int:
        """Learn from the tokens that came after `text`, and give how many of them the continuation foretold."""
        if not self.length:
            return 0
        for level, token in enumerate(emitted):
            was_right = token == text[self.start + level % (len(text) - self.start)]
            for tally in (self.of_request, self.shared):
                tally.add(min(self.length + level, LONGEST_MATCH), was_right)
            if not was_right:
                return level
        return len(emitted)
