"""`visualgen bench`: the attention kernel beside SDPA, and whole requests beside stock diffusers."""
