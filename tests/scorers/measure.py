"""Prints the figures of docs/reference/scorers.md. Run `python -m tests.scorers.measure`, with any parts' names."""

import logging
import sys
import time
from collections import defaultdict
from dataclasses import replace

import numpy as np
from PIL import Image

import visualgen as vg
from tests.helpers import QUICK, ROOT
from tests.scorers.scenes import as_mp4, contradict, generate_from, judge_planted_set, noisy, pan, pulsing
from visualgen import scorers
from visualgen.media.images import encode_image
from visualgen.pocket import world


def photographs():
    from skimage import data

    return {"person": data.astronaut(), "cat": data.chelsea(), "cup": data.coffee(), "motorcycle": stereo_pair()[0]}


def stereo_pair():
    from skimage import data

    return data.stereo_motorcycle()[:2]


def show(name, values):
    print(f"{name}: {min(values):.3f} to {max(values):.3f}, of {len(values)}")


def judge():
    for model, count, seed in (("pocket-4step", 600, 77), ("pocket", 100, 78)):
        with vg.VisualGen(model) as engine:
            rows = judge_planted_set(engine, count, seed)
        found = [row.scores["match"] < 1 for row in rows if row.planted]
        alarms = [row.scores["match"] < 1 for row in rows if not row.planted]
        print(f"{model}: found {sum(found)} of {len(found)}, and flagged {sum(alarms)} of the other {len(alarms)}")
        for is_still in (True, False):
            moved = [scorers.motion(row.clip) for row in rows if (row.motion == "still") == is_still]
            for name in ("movement", "flicker"):
                show(f"  {name}, {'still' if is_still else 'moving'}", [scores[name] for scores in moved])


def motion():
    for size in ((96, 64), (1280, 720)):
        still = pan(photographs()["cup"], 0, size)
        clips = {f"pan of {percent}%": pan(photographs()["cup"], percent, size) for percent in (0.3, 1, 3, 6)}
        for name, clip in (clips | {"pulsing": pulsing(still), "noisy": noisy(still)}).items():
            print(size, name, scorers.motion(clip))


def likeness():
    scorer = scorers.Likeness()
    pictures = list(photographs().values())
    starts = {
        "a JPEG copy": [(encode_image(picture, "jpeg", 60), picture) for picture in pictures],
        "the stereo pair": [stereo_pair()],
        "another photograph": [(one, other) for one in pictures for other in pictures if one is not other],
    }
    for name, pairs in starts.items():
        show(name, [scorer(clip, {"image": image})["likeness"] for clip, image in pairs])
    rng = np.random.default_rng(6)
    values = defaultdict(list)
    with vg.VisualGen("pocket-4step") as engine:
        for seed in range(20):
            scene = world.draw_scene(rng)
            clip = generate_from(engine, scene, f"the {scene.subject} {scene.motion}", seed)
            for name, image in (("its own image", scene), ("another subject", contradict(scene, "subject", rng))):
                for score, value in scorer(clip, {"image": world.true_frames(image, 1)}).items():
                    values[f"pocket-4step, {name}, {score}"].append(value)
    for name, each in values.items():
        show(name, each)


def duplicates():
    embed = scorers.Duplicates().embed
    rng = np.random.default_rng(9)
    values = defaultdict(list)
    with vg.VisualGen("pocket-4step") as engine:
        for seed in range(20):
            scene = world.draw_scene(rng)
            prompt = f"the {scene.subject} {scene.motion}"
            other_prompt = f"the {scene.subject} {contradict(scene, 'motion', rng).motion}"
            elsewhere = replace(scene, x=rng.uniform(28, 68), sun=rng.uniform(10, 86), hills=rng.uniform(0, 6))
            clip = generate_from(engine, scene, prompt, seed)
            others = {
                "encoded again": as_mp4(clip.frames),
                "another seed": generate_from(engine, scene, prompt, 100 + seed),
                "another motion": generate_from(engine, scene, other_prompt, seed),
                "another layout": generate_from(engine, elsewhere, prompt, seed),
            }
            vector = embed(clip)
            for name, other in others.items():
                values[name].append(vector @ embed(other))
    for picture in photographs().values():
        clip = pan(picture, 2, (384, 256))
        vector = embed(clip)
        values["a photograph's pan, encoded"].append(vector @ embed(as_mp4(clip)))
        values["a photograph's pan, backwards"].append(vector @ embed(clip[::-1]))
    for name, each in values.items():
        show(name, each)


def objects():
    scorer = scorers.Objects("subject")
    for name, picture in photographs().items():
        print(name, {asked: scorer(picture, {"subject": asked})["subject_confidence"] for asked in photographs()})
    rng = np.random.default_rng(0)
    cars = [world.true_frames(replace(world.draw_scene(rng), subject="car", size=24), 1) for _ in range(5)]
    show("drawn cars", [scorer(car, {"subject": "car"})["subject_confidence"] for car in cars])


def edges():
    row = {"video": ROOT / "assets/clips/car.mp4"}
    prompts = ("a blue car by day", "a green car at sunset", "a yellow car at night")
    with vg.serve("pocket-omni", config=QUICK) as server:
        client = vg.Client(server.url)
        for prompt in prompts:
            clips = [client.transfer(row["video"], prompt, control="edge", seed=seed) for seed in range(3)]
            show(prompt, [scorers.edges(clip, row)["edge_match"] for clip in clips])
    rng = np.random.default_rng(0)
    others = [world.true_frames(world.draw_scene(rng), world.FRAMES) for _ in range(50)]
    show("unrelated", [scorers.edges(clip, row)["edge_match"] for clip in others])


def time_call(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def speed():
    """Time each scorer on decoded frames, after its first call. These are seconds of CPU, so use one thread."""
    calls = {
        "motion": scorers.motion,
        "judge": lambda clip: scorers.judge(clip, {"prompt": "a red car"}),
        "edges": lambda clip: scorers.edges(clip, {"video": clip}),
        "Likeness": scorers.Likeness(),
        "Duplicates": scorers.Duplicates().embed,
        "Objects": lambda clip: scorers.Objects("subject")(clip, {"subject": "cup"}),
    }
    small = pan(photographs()["cup"], 1, frames=17)
    large = pan(photographs()["cup"], 0.5, (1280, 720), frames=189)
    for name, call in calls.items():
        call(small[0] if name == "Objects" else small)
        print(f"{name}: {time_call(call, small):.4f} s at 96x64x17, {time_call(call, large):.4f} s at 1280x720x189")
    size = len(scorers.Duplicates().embed(Image.new("RGB", (8, 8))))
    for count in (1000, 10_000, 100_000):
        vectors = np.random.default_rng(0).standard_normal((count, size), np.float32)
        seconds = time_call(scorers.Duplicates().compare, vectors, list(range(count)))
        print(f"comparing {count:,} vectors of {size}: {seconds:.3f} s")


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # each clip that stands still would be called frozen
    parts = {part.__name__: part for part in (motion, likeness, duplicates, objects, edges, judge, speed)}
    for name in sys.argv[1:] or parts:
        parts[name]()
