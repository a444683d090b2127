"""`visualgen tune`: measure speed-ups on a model, and pick the fastest that keeps a quality budget.

`run.py` holds the stages. `recipes.py` measures quantized attention and `weights.py` weight formats, or else
`fitting.py` calibrates TeaCache or skip_softmax. All measure through `variants.py`. Then `written.py` loads the whole
config that is to be written, and measures that. The figures are a report of `report.py`.
"""
