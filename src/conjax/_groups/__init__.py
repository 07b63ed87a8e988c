"""Statistics for each group of a long table."""
