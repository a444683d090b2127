"""Kills a server or its worker at 20 random moments, with the real model, and then a batch.

python -m benchmarks.kills. `make test-slow` does the same around a stub, which loads at once.
"""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.helpers import wait_until
from tests.server.stub import Process

KILLS = 20
ROWS = 100  # of the batch, which must outlast its kills
PROMPT = "a red car drives right"
rng = random.Random(0)


def kill_servers(server: Process) -> dict[str, int]:
    """Submit jobs and kill the server, or every fourth time its worker alone. Return each job's seed, by its id."""
    seeds: dict[str, int] = {}
    for turn in range(KILLS):
        for _ in range(3):
            job = server.client.submit(PROMPT, seed=len(seeds), num_frames=5)
            seeds[job.id] = len(seeds)
        time.sleep(rng.uniform(0, 0.8))
        if turn % 4 == 3:
            server.worker.kill()
            wait_until(lambda: not server.client.health())
            wait_until(server.client.health)
        else:
            server.stop(signal.SIGKILL)
            server.start()
    return seeds


def kill_batches(server: Process, folder: Path, rows: int) -> tuple[list[bytes], int]:
    """Kill and restart a batch of the same clips. Return them, and how many finished ones were written again."""
    (folder / "table.csv").write_text("prompt,seed,num_frames\n" + "".join(f"{PROMPT},{n},5\n" for n in range(rows)))
    command = [sys.executable, "-m", "visualgen", "batch", "table.csv", "--out", ".", "--url", server.url]
    writes: set[tuple[str, int]] = set()
    for turn in range(KILLS + 1):
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as batch:
            if turn < KILLS:
                time.sleep(rng.uniform(0.5, 3))
                assert batch.poll() is None, "the batch ended before its kill"
                batch.kill()
        writes |= {(path.name, path.stat().st_mtime_ns) for path in folder.glob("files/[!.]*")}
    entries = map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())
    return [(folder / entry["file"]).read_bytes() for entry in entries], len(writes) - rows


def main() -> None:
    """Kill servers and then batches, and print what was lost, repeated or left behind."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Process(folder / "storage", model="pocket-4step", module="visualgen") as server:
            seeds = kill_servers(server)
            jobs = {seed: server.client.job(job_id).result().data for job_id, seed in seeds.items()}
            clips, redone = kill_batches(server, folder, ROWS)
            report = {
                "jobs completed": len(jobs),
                "equal to the batch's clips": sum(data == clips[seed] for seed, data in jobs.items()),
                "stray files in storage": len(server.files()) - len(jobs),
                "rows done": len(clips),
                "rows done twice": redone,
                "stray files in the data set": len(list((folder / "files").iterdir())) - len(clips),
            }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
