"""Optuna's dashboard, and the copy of the study that it reads."""
