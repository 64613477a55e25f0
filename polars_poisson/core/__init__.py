"""Types, errors and helpers that every other layer shares."""
