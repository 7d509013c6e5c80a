"""Comparing runs: log reader, statistics, charts and writers."""
