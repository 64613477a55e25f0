"""The verbs that users call. Each checks its arguments, and hands the work to a `Model`."""
