"""Convolutional heads and dynamics for an observation that is one grid of categoricals."""
