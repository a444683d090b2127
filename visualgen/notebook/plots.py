"""pyplot, in the cookbook's style."""

import matplotlib.pyplot as plt

plt.style.use("visualgen.notebook.book")
