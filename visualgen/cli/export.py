"""`visualgen export`."""

from pathlib import Path
from typing import Annotated

import typer

from visualgen.cli.common import say
from visualgen.errors import quote

FORMAT_HELP = "videofolder, imagefolder or lerobot. Default: imagefolder if all rows are stills, or else videofolder."
SPLIT_HELP = "A split's share. Repeat it for each. Default: train=0.8, validation=0.1 and test=0.1."


def parse_splits(arguments: list[str]) -> dict[str, float]:
    """Read `train=0.9` and `test=0.1`, given apart or joined by a comma."""
    shares: dict[str, float] = {}
    for pair in ",".join(arguments).split(","):
        name, _, share = pair.strip().partition("=")
        if name in shares:
            raise typer.BadParameter(f"--split names {quote(name)} twice")
        try:
            shares[name] = float(share)
        except ValueError:
            raise typer.BadParameter(f"--split takes a name and a share, as in train=0.8 (got {quote(pair)})") from None
    return shares


def export(
    folders: Annotated[list[Path], typer.Argument(metavar="FOLDER...", help="A batch's folder, or each shard's.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder, or an earlier export to replace.")],
    format: Annotated[str | None, typer.Option(help=FORMAT_HELP)] = None,
    splits: Annotated[list[str] | None, typer.Option("--split", metavar="NAME=SHARE", help=SPLIT_HELP)] = None,
    group: Annotated[
        str | None,
        typer.Option(metavar="LABEL", help="Keep rows with one value of it in one split. Default: by source."),
    ] = None,
    allow_mixed: Annotated[
        bool, typer.Option("--allow_mixed", help="Take folders that differ in model or set-up.")
    ] = False,
) -> None:
    """Export a batch's finished rows for training, with splits and a data card."""
    from visualgen.dataset.export import export_sets

    def show(line: str) -> None:
        say(line, err=line.startswith("Warning:"))

    for folder in folders:
        if "=" in folder.name and not folder.exists():
            raise typer.BadParameter(f"{quote(str(folder))} is no folder: give each split its own --split")
    shares = parse_splits(splits) if splits else None
    export_sets(folders, out, format=format, splits=shares, group=group, allow_mixed=allow_mixed, say=show)
