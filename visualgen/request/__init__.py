"""From what a user asks for to a frozen plan, and the receipt of what was done. No torch, no weights."""
