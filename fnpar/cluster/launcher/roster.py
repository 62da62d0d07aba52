"""What the referee has last heard from each launcher."""

import dataclasses

from fnpar.cluster.launcher.messages import FRESH_SECONDS, Report
from fnpar.cluster.launcher.seating import Seat


@dataclasses.dataclass
class Roster:
    """The launchers' latest reports, by node.

    Attributes:
        reports: Each one's.
        heard: When it came.
        last_arrival: When a launcher last came, for the first time or after an absence.
    """

    reports: dict[int, Report] = dataclasses.field(default_factory=dict)
    heard: dict[int, float] = dataclasses.field(default_factory=dict)
    last_arrival: float = 0.0

    def enter(self, now: float, report: Report) -> None:
        if not self.is_present(now, report.node):
            self.last_arrival = now
        self.reports[report.node], self.heard[report.node] = report, now

    def remove(self, node: int) -> None:
        self.reports.pop(node, None)
        self.heard.pop(node, None)

    def is_present(self, now: float, node: int) -> bool:
        return node in self.heard and now - self.heard[node] < FRESH_SECONDS

    def is_new(self, report: Report) -> bool:
        """Whether it is from another launcher than the last one of its node."""
        return report.node in self.reports and self.reports[report.node].identity != report.identity

    def present(self, now: float) -> list[int]:
        return sorted(node for node in self.heard if self.is_present(now, node))

    def seats(self, nodes: list[int]) -> list[Seat]:
        return [(node, slot) for node in nodes for slot in range(self.reports[node].slots)]
