"""Launching kernels: on a GPU, interpreted, or compile only. The one package that knows Triton's private names."""

from rudnn.runtime.component import Component, Constant, Value, builtin
from rudnn.runtime.descriptors import trips_driver
from rudnn.runtime.fitting import shrinks_to_fit
from rudnn.runtime.interpreter import checked_interpreter
from rudnn.runtime.launch import launch
from rudnn.runtime.offline import Build, compile_only
from rudnn.runtime.plans import Plan, PlanChoice, forced_plan, planner, recorded_plans
from rudnn.runtime.races import RaceError
from rudnn.runtime.resources import Resources
from rudnn.runtime.targets import TARGETS, Target, UnsupportedGpuError, planning_for, target_of
from rudnn.runtime.watch import OutOfBoundsError, Work, watching

__all__ = [
    "TARGETS",
    "Build",
    "Component",
    "Constant",
    "OutOfBoundsError",
    "Plan",
    "PlanChoice",
    "RaceError",
    "Resources",
    "Target",
    "UnsupportedGpuError",
    "Value",
    "Work",
    "builtin",
    "checked_interpreter",
    "compile_only",
    "forced_plan",
    "launch",
    "planner",
    "planning_for",
    "recorded_plans",
    "shrinks_to_fit",
    "target_of",
    "trips_driver",
    "watching",
]
