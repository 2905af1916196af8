"""The kinds of round."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """How many rows the target verifies, the anchor included, and where they come from. One row is plain decoding."""

    rows: int
    branching: bool = False
    lookup: bool = False  # whether the match's continuation is offered, which may run deeper than the drafter
    skips_drafter: bool = False

    @classmethod
    def looked_up(cls, rows: int) -> "Plan":
        return cls(rows, lookup=True, skips_drafter=True)

    @property
    def runs_drafter(self) -> bool:
        return self.rows > 1 and not self.skips_drafter

    def __str__(self) -> str:
        if not self.runs_drafter:
            return f"lookup:{self.rows}" if self.lookup else "plain"
        return f"{'tree' if self.branching else 'chain'}:{self.rows}{'+lookup' if self.lookup else ''}"


PLAIN = Plan(1)
