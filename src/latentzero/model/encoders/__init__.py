"""Encoders map one observation to its latent."""
