"""Bayesian last layers for neural networks."""
