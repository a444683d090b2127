"""The work of `visualgen generate`: read its request, make it here or on a server, and write the files."""
