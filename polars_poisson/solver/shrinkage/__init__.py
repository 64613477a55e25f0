"""Smooths, random intercepts and the elastic net: coefficients that are drawn towards zero."""
