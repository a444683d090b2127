"""`vg.Client`: talks to our server, or to a real trtllm-serve."""

from visualgen.client.http import Client

__all__ = ["Client"]
