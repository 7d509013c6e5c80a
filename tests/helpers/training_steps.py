"""An env that counts only the steps of training, not those of the probes that precede it."""

import psutil
from helpers.envs import RandomWalkEnv

from latentzero.runs.run_directory import LOCK_FILE


class StepCountingEnv(RandomWalkEnv):
    """Subclasses override `on_training_step`. `train` probes an env before it locks the run directory."""

    step_count = 0

    def step(self, action):
        if self.step_count or any(file.path.endswith(LOCK_FILE) for file in psutil.Process().open_files()):
            self.step_count += 1
            self.on_training_step()
        return super().step(action)
