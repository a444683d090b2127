"""The families that keep their diffusers pipelines. Only their denoisers' blocks and self-attention are taken over."""
