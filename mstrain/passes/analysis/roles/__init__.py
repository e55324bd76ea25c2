"""Telling weights from running statistics and constants."""

# ruff: noqa: F401

from mstrain.passes.analysis.roles.flow import dependents, operands, running_statistics, size_sources
from mstrain.passes.analysis.roles.kinds import Origin, Role, TensorRole, with_role
from mstrain.passes.analysis.roles.rules import find_roles
