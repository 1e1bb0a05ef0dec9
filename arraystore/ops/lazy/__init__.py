"""Lazy expressions.

`expression` is what users hold. `building` and `selecting` apply NumPy's rules and make the graph of `nodes`
and `folds`. `planning` groups its work into passes, `running` carries them out through `reading`, and
`streaming` feeds an expression to a write.
"""
