"""MLflow tracking, registry and serving."""
