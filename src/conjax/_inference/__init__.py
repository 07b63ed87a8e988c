"""What can be read off a posterior: marginals, predictions, draws and cross-validation."""
