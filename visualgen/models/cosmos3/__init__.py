"""Cosmos3: diffusers' building blocks under our own forward pass and sampling loop."""
