"""`visualgen compare`: time several configs on the same requests, and show their pictures side by side.

`sides.py` reads what is compared, and `rounds.py` times each side in a process of its own, which is `process.py`.
`memory.py` says what a side took, and whether all fit at once. `summary.py` works out the figures of
`report.py`, and `page.py` shows them.
"""
