"""`visualgen batch`: a data set from a table of requests."""
