"""The normal equations of a step: dense, with absorbed factors, or for a stack of groups."""
