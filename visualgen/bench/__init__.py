"""`visualgen bench`: the CPU kernels beside their peers, and whole requests beside stock diffusers."""
