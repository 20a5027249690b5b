"""Tile programs for Ascend's vector cores, and the simulator that runs them."""

from foldry.runtime.ascend.counts import Counts, counting
from foldry.runtime.ascend.device import device_named
from foldry.runtime.ascend.memory import SimulationError

__all__ = ["Counts", "SimulationError", "counting", "device_named"]
