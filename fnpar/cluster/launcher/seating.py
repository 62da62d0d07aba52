"""Who runs a rank in a job that may shrink and grow.

A *seat* is a node and one of its slots. Those of the last attempt are *members*, and the others
are spares. A spare that is given a rank is *on trial* until the job has trained with it. If that
attempt fails, the job goes back to its members, and the spare's host waits, each time for longer.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence

Seat = tuple[int, int]

_STRIKES = 2
_LONGEST_WAIT = 3600.0


@dataclasses.dataclass
class Seating:
    """Chooses the seats of each attempt.

    Attributes:
        least: The fewest ranks to go on with.
        first_wait: How long a host waits after a join has first come to nothing.
        fit: A number of replicas, and the devices that so many processes have. Until the ranks
            declare theirs, it stands for the job's full size, whose divisors are all safe.
        members: The seats that the job goes back to.
        on_trial: The running attempt's other seats.
    """

    least: int
    first_wait: float
    fit: tuple[int, int, int] = (1, 1, 1)
    members: set[Seat] = dataclasses.field(default_factory=set)
    on_trial: set[Seat] = dataclasses.field(default_factory=set)
    _strikes: collections.Counter[Seat] = dataclasses.field(default_factory=collections.Counter)
    _setbacks: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    _lost: set[int] = dataclasses.field(default_factory=set)
    _waits_until: dict[int, float] = dataclasses.field(default_factory=dict)

    def choose(self, now: float, present: Sequence[Seat]) -> list[Seat]:
        """The largest job that these seats allow, in the order of ranks; empty if there is none."""
        rested = [seat for seat in present if seat in self.members or not self._waits(now, seat)]
        sound = [seat for seat in rested if not self.keeps_failing(seat)]
        for seats in (sound, rested, present):
            # JAX's coordinator must be on node 0, whose address is the only one that all know.
            if seats and seats[0][0] == 0 and (size := self.size_for(len(seats))):
                others = sorted(seats[1:], key=lambda seat: seat not in self.members)
                return sorted([seats[0], *others][:size])
        return []

    def size_for(self, available: int) -> int:
        """The most processes, up to `available`, whose devices the replicas split over, or 0."""
        replicas, devices, size = self.fit
        for count in range(available, self.least - 1, -1):
            if count * devices % size == 0 and replicas % (count * devices // size) == 0:
                return count
        return 0

    def seat(self, now: float, seats: Iterable[Seat], *, trial: bool) -> None:
        """Begins an attempt. A host that had to be taken before its time is not on trial."""
        new = {seat for seat in seats if seat not in self.members and not self._waits(now, seat)}
        self.on_trial = new if trial else set()
        self.members = set(seats) - self.on_trial

    def pass_trial(self) -> None:
        self.members |= self.on_trial
        self.on_trial = set()

    def fail_trial(self, now: float, *, for_good: bool) -> None:
        for node in {node for node, _ in self.on_trial}:
            self.hold_back(now, node)
            if for_good:
                self._waits_until[node] = math.inf
        self.on_trial = set()

    def hold_back(self, now: float, node: int) -> None:
        """Makes a host wait for its next turn, twice as long as the last time."""
        wait = self.first_wait * 2 ** min(self._setbacks[node], 12)
        self._waits_until[node] = now + min(wait, _LONGEST_WAIT)
        self._setbacks[node] += 1

    def lose(self, now: float, node: int) -> None:
        """The job goes on without a member's host, which may come back at once the first time."""
        if node in self._lost:
            self.hold_back(now, node)
        self._lost.add(node)

    def blame(self, seats: Iterable[Seat]) -> None:
        self._strikes.update(seats)

    def keeps_failing(self, seat: Seat) -> bool:
        return self._strikes[seat] >= _STRIKES

    def renew(self, node: int) -> None:
        """A new launcher on a host means that it may have been mended, or changed for the worse."""
        self.members = {seat for seat in self.members if seat[0] != node}
        for seat in [seat for seat in self._strikes if seat[0] == node]:
            del self._strikes[seat]
        if self._waits_until.get(node) == math.inf:
            del self._waits_until[node]

    def _waits(self, now: float, seat: Seat) -> bool:
        return now < self._waits_until.get(seat[0], -math.inf)
