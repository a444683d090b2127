"""`visualgen tune`: measure the attention recipes on a model, and pick the fastest within a quality budget."""
