"""The config schema, parsing and named presets."""
