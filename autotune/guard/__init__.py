"""Keeps the host alive: the memory budget, the probes and the watchdog."""
