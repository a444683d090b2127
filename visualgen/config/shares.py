"""How things are shared out among ranks. The engine and the planner both go by this."""


def share_out(total: int, ranks: int, unit: int = 1) -> list[int]:
    """As evenly as whole units allow; the first ranks take what is over."""
    each, over = divmod(total // unit, ranks)
    return [unit * (each + (rank < over)) for rank in range(ranks)]


def mlp_shares(width: int, ranks: int) -> list[int]:
    """In whole blocks of the weight formats, where there are enough of those."""
    unit = next(unit for unit in (128, 64, 16, 1) if width % unit == 0 and width >= unit * ranks)
    return share_out(width, ranks, unit)
