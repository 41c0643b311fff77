"""The paper's tables and figures: the method against its baselines and other vague targets."""
