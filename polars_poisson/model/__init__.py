"""`fit` joins the stages; `Fit` holds the result and its verbs."""
