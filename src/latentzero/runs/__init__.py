"""The run directory: its config and logs, tensor files, format migrations and progress output."""
