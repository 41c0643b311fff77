"""The config schema, its loader and the presets."""
