"""Covariances, tests and intervals, as functions of a solved model."""
