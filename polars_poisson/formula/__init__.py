"""From formula text to terms, Polars expressions and a learnt encoding."""
