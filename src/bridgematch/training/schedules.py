"""The order in which iterative matching trains the two directions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """The phases of one iteration. A direction is False for forward, and True for reverse.

    Attributes:
        cycle: the directions that each phase of an iteration trains.
        crossed: whether a direction trains on the other direction's pairs, rather than its own.
        from_reference: whether the reference process generates the first pairs. Otherwise the
            first phase trains on the data.
    """

    cycle: tuple[tuple[bool, ...], ...]
    crossed: bool = False
    from_reference: bool = False

    def get_directions(self, phase: int) -> tuple[bool, ...]:
        """Return the directions that phase number `phase`, counted from 0, trains."""
        return self.cycle[phase % len(self.cycle)]

    def get_iteration(self, phase: int) -> int:
        """Return the iteration, counted from 1, that contains `phase`."""
        return phase // len(self.cycle) + 1

    def get_teacher_direction(self, reverse: bool) -> bool:
        """Return the direction that generates the training pairs of the direction `reverse`."""
        return reverse != self.crossed


SCHEDULES = {
    "forward": Schedule(((False,),)),  # Reflow, and staged Light SBB
    "two_chains": Schedule(((False,), (True,))),  # Reflow, separately in each direction
    "imf": Schedule(((False,), (True,)), crossed=True),  # iterative Markovian fitting
    "ipf": Schedule(((True,), (False,)), crossed=True, from_reference=True),  # proportional fitting
    "online": Schedule(((False, True),), crossed=True),  # α-DSBM
}
