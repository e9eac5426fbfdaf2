"""Launching kernels: on a GPU, interpreted, or compile only. The one package that knows Triton's private names.

The names exported here are the interface for rudnn's own packages, and the checker imports no submodule.
The compatibility promise does not cover them: they may change in any release.
"""

from rudnn.runtime.arguments import host_can_read, without_host_reads
from rudnn.runtime.autotuning import Attempt, Selection, selecting
from rudnn.runtime.component import Component, Constant, Value, builtin
from rudnn.runtime.cpu_driver import CpuDriver
from rudnn.runtime.descriptors import trips_driver
from rudnn.runtime.driver import StandIn
from rudnn.runtime.fitting import shrinks_to_fit
from rudnn.runtime.internals import patched
from rudnn.runtime.interpreter import checked_interpreter, tracing_nans
from rudnn.runtime.interpreter.lines import SourceLine
from rudnn.runtime.interpreter.masked_loads import zero_filling
from rudnn.runtime.launch import is_compiled, launch
from rudnn.runtime.offline import Build, compile_only
from rudnn.runtime.plans import MAX_HEAD_SIZE, Plan, PlanChoice, forced_plan, planner, recorded_plans
from rudnn.runtime.races import RaceError
from rudnn.runtime.recipes.layouts import dense_strides
from rudnn.runtime.recipes.memory import forget
from rudnn.runtime.recipes.remembering import remembered
from rudnn.runtime.recipes.script import at_every_call, interned
from rudnn.runtime.recipes.tensors import Placeholder, needs_gradient, replayed
from rudnn.runtime.targets import TARGETS, Target, UnsupportedGpuError, planning_for, target_of
from rudnn.runtime.tuned import Table, extend_table, overlaid_plans, table_key, table_path
from rudnn.runtime.watch import OutOfBoundsError, Region, WatchedLaunch, Work, watching

__all__ = [
    "MAX_HEAD_SIZE",
    "TARGETS",
    "Attempt",
    "Build",
    "Component",
    "Constant",
    "CpuDriver",
    "OutOfBoundsError",
    "Placeholder",
    "Plan",
    "PlanChoice",
    "RaceError",
    "Region",
    "Selection",
    "SourceLine",
    "StandIn",
    "Table",
    "Target",
    "UnsupportedGpuError",
    "Value",
    "WatchedLaunch",
    "Work",
    "at_every_call",
    "builtin",
    "checked_interpreter",
    "compile_only",
    "dense_strides",
    "extend_table",
    "forced_plan",
    "forget",
    "host_can_read",
    "interned",
    "is_compiled",
    "launch",
    "needs_gradient",
    "overlaid_plans",
    "patched",
    "planner",
    "planning_for",
    "recorded_plans",
    "remembered",
    "replayed",
    "selecting",
    "shrinks_to_fit",
    "table_key",
    "table_path",
    "target_of",
    "tracing_nans",
    "trips_driver",
    "watching",
    "without_host_reads",
    "zero_filling",
]
