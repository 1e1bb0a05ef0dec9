"""Building expressions by NumPy's rules, and rewriting them into faster folds."""
