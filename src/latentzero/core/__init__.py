"""Specs, batches, errors and process-level utilities. Imports no other latentzero package."""
