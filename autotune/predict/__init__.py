"""A model of the engine: vLLM's scheduler, simulated, with a cost per step fitted to measurements."""

from autotune.predict.calibration import Model, Observation, fit
from autotune.predict.cost import StepCost
from autotune.predict.forecast import Forecast
from autotune.predict.job import Job, Limits
from autotune.predict.simulation import simulate

__all__ = ["Forecast", "Job", "Limits", "Model", "Observation", "StepCost", "fit", "simulate"]
