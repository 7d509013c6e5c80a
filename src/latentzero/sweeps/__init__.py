"""Grids of runs, scheduled in subprocesses or on Ray."""
