"""Passes: functions from graph to graph that leave their argument alone."""
