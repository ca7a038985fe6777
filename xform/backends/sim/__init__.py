"""Runs emitted CUDA or HIP on the CPU, checking and counting as it goes."""

from xform.backends.sim.build import why_unavailable
from xform.backends.sim.launch import run

__all__ = ["run", "why_unavailable"]
