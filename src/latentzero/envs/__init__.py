"""Gymnasium adapters. They hide spaces, `info` dicts and autoreset modes from the other packages."""
