"""A pool with a clock of its own, which runs autotune's real loop, planner, pilot and driver on a simulated engine.

It tests autotune. Its speeds are nobody's measurements.
"""
