"""`python -m polars_poisson` is the command line."""

from polars_poisson.jobs.cli import main

if __name__ == "__main__":
    main()
