"""The landmark encoder: a frame stack as the positions and velocities of its moving objects."""
