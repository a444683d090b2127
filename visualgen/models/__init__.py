"""The models: a pipeline for each family, and the loading, the VAE and the request's state that they share."""
