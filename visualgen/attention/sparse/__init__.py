"""The sparse methods. Each chooses pairs of blocks, and hands them to whichever kernel the recipe selects."""
