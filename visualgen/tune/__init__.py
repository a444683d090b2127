"""`visualgen tune`: measure speed-ups on a model, and pick the fastest that keeps a quality budget.

`recipes.py` chooses a quantized attention, and `fitting.py` calibrates TeaCache or skip_softmax. Both measure through
`compare.py`, and return a report of `report.py`.
"""
