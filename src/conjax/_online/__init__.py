"""Updates over time: streams, rolling windows and forgetting."""
