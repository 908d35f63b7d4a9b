"""Chooses what to measure next, as a pure function of the study."""
