"""Saved models: their records, writing, reading and migration."""
