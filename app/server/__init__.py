"""The process around the protocols: start-up, signals, logs, metrics, health and middleware."""
