"""Testing whether a protected model can be made to edit a forbidden image."""
