"""Covariances as bread, meat, bread. The unit is always the row, never the cell."""
