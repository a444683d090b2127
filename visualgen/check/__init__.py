"""`visualgen check`: what would go wrong, from JSON files alone, before the wait for weights."""
