"""From a config to the inputs of a protection run."""
