"""Storing and sampling experience. It holds no network."""
