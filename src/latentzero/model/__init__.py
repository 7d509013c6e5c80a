"""The world model: encoders, transformer, dynamics and action distributions."""
