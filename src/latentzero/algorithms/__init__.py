"""The updates: the two policy improvement algorithms, and world model learning. No envs and no files."""
