"""Sparse matrices whose stored values are tracked. Start with `matrix.py`.

Nothing here makes a matrix dense. Wherever SciPy only moves entries about, it is run on a matrix of
*labels*, which number the entries, and the tracked values are then gathered by those. See
`labels_for` in `mechanisms.py`.
"""
