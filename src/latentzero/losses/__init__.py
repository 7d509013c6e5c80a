"""Losses, returns and statistics, as pure functions."""
