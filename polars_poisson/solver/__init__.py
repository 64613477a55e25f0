"""Maximum likelihood on blocks of arrays. Knows nothing about frames."""
