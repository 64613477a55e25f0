"""Job files, output folders and the command line."""
