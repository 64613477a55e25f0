"""The Polars side: sources, the contract, cells and blocks."""
