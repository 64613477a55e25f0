"""Crosstabs, person-time, rates and distributions."""
