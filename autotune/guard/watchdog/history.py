"""Available memory over a launch's life, in bounded space."""

from bisect import bisect_left
from itertools import groupby

# Over an hour at full detail, in about 2 MB.
CAPACITY = 16384


class History:
    """Points of (time, lowest bytes since the point before). Old ones are merged, which keeps every dip."""

    def __init__(self) -> None:
        # Appended to or replaced, never edited, so other threads can read it without a lock.
        self.points: list[tuple[float, int]] = []

    def add(self, time: float, lowest: int) -> None:
        self.points.append((time, lowest))
        if len(self.points) >= CAPACITY:
            old, new = self.points[: -CAPACITY // 4], self.points[-CAPACITY // 4 :]
            width = (old[-1][0] - old[0][0]) / (CAPACITY // 4)
            groups = (list(group) for _, group in groupby(old, lambda point: point[0] // width))
            self.points = [(group[-1][0], min(size for _, size in group)) for group in groups] + new

    def since(self, time: float) -> list[int]:
        """The lowest bytes of each interval that ends at or after `time`."""
        points = self.points
        return [size for _, size in points[bisect_left(points, (time, 0)) :]]
