"""Callbacks: the base class, and the built-in ones."""

from mstrain.callbacks.base import Callback, LambdaCallback, Run
from mstrain.callbacks.best import EarlyStopping, ModelCheckpoint
from mstrain.callbacks.csv_logger import CSVLogger
from mstrain.callbacks.history import History
from mstrain.callbacks.progress import LossMonitor, ProgressBar, TimeMonitor
from mstrain.callbacks.rates import LearningRateScheduler, ReduceLROnPlateau

__all__ = [
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "History",
    "LambdaCallback",
    "LearningRateScheduler",
    "LossMonitor",
    "ModelCheckpoint",
    "ProgressBar",
    "ReduceLROnPlateau",
    "Run",
    "TimeMonitor",
]
