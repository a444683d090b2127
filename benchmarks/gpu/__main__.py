"""Check and time visualgen on this machine's GPU, offline. Without a GPU, the same code runs small on the CPU.

Exits with 1 unless every part passes.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.parts import SECONDS, Launcher, time_limit
from benchmarks.gpu.results import Results

MOST_SECONDS = 570  # the rest of 10 minutes is for starting and ending


def read_arguments() -> argparse.Namespace:
    """Parse the command line, and refuse what could only fail minutes later."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=SECONDS, default=list(SECONDS), help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to use, for packages that the machine lacks")
    parser.add_argument("--seconds", type=float, default=MOST_SECONDS, help="for all parts (default: %(default)s)")
    parser.add_argument(
        "--out", type=Path, default=os.environ.get("OUT") or "outputs", help="a folder (default: $OUT, or outputs)"
    )
    args = parser.parse_args()
    if args.wheels and not any(args.wheels.glob("*.whl")):
        parser.error(f"--wheels: there is no wheel in {args.wheels.absolute()}: `make gpu-wheels` downloads them")
    if not args.seconds > 0:
        parser.error(f"--seconds must be above 0 (got {args.seconds})")
    return args


def install_wheels(wheels: Path, target: Path) -> None:
    """Install the wheels into a folder of their own, so that the machine's Python stays as it is."""
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels.glob("*.whl")], check=True, timeout=120)


def print_summary(results: Results) -> None:
    document = results.read()
    print(f"\n{document['about']}")
    for name, part in document["parts"].items():
        print(f"  {name:10} {part['outcome']:10} {part.get('seconds', 0):4.0f} s")
        for check, found in part["checks"].items():
            if found["outcome"] not in ("passed", "skipped"):
                print(f"    {found['outcome']}: {check}")
    print(f"The results are in {results.path}")


def main(packages: Path) -> int:
    """Run the parts in turn, and return the exit code. `packages` is an empty folder for `--wheels`."""
    args = read_arguments()
    deadline = time.monotonic() + args.seconds
    results = Results(args.out.absolute() / "gpu-tests.json")
    results.path.unlink(missing_ok=True)  # an earlier run's must not pass for this one's
    launcher = Launcher(packages, hide_gpus=args.device == "cpu")
    try:
        if args.wheels:
            install_wheels(args.wheels, packages)
        machine = json.loads(launcher.output_of("benchmarks.gpu.machine"))
    except subprocess.SubprocessError as error:
        sys.exit(f"error: {error}")
    if args.device == "cuda" and machine["device"] != "cuda":
        sys.exit(f"error: --device cuda, but torch {machine['versions']['torch']} finds no GPU")

    names = [name for name in SECONDS if name in args.parts]
    results.start(machine, names)
    print(results.read()["about"], flush=True)
    for index, name in enumerate(names):
        limit = time_limit(names[index:], deadline - time.monotonic())
        print(f"\n== {name}, in at most {limit:.0f} s", flush=True)
        launcher.run_part(name, limit, results)
    passed = results.finish()
    print_summary(results)
    return 0 if passed else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running part is ended too
    with tempfile.TemporaryDirectory(prefix="visualgen-") as folder:
        sys.exit(main(Path(folder)))
