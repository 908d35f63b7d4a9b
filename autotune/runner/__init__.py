"""Carries out jobs on real engines. It knows no Optuna and no database."""
