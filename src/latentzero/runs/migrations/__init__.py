"""Upgrading stored data to the current format version, in memory. Files on disk are never converted.

`upgrade` has the functions that readers call. Each `formatN` module converts format N to format N + 1.
"""
