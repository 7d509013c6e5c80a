"""The training loop and its checkpoints: the only package in which envs meet updates."""
