"""Loads the real cosmos_guardrail without its vision stack or its downloads.

As a script, it times the real word lists beside ours: python -m tests.guardrail.real_nvidia PROMPT.json
"""

import importlib
import random
import shutil
import statistics
import string
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import visualgen as vg
from tests.helpers import write_lists
from visualgen.guardrail.lists import load_lists
from visualgen.guardrail.nvidia import NvidiaMatcher
from visualgen.request.prompts import read_prompt

PACKAGES = ["cosmos-guardrail==0.3.2", "better-profanity==0.7.0", "nltk==3.10.4", "joblib"]
VISION = (
    "cv2 peft imageio retinaface retinaface.data retinaface.layers.functions.prior_box "
    "retinaface.models.retinaface retinaface.utils.nms.py_cpu_nms"
)
WORDNET = Path("/usr/share/wordnet")  # Debian's wordnet-base; without it no word has a lemma, on either side


@contextmanager
def real_package(folder):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, *PACKAGES], check=True
    )
    from diffusers import AutoencoderKLWan  # noqa: F401
    from transformers import AutoModelForCausalLM, SiglipModel, SiglipProcessor  # noqa: F401  before cv2 is stood in for

    sys.path.insert(0, str(folder))
    sys.modules.update({name: mock.MagicMock() for name in VISION.split()})
    try:
        module = importlib.import_module("cosmos_guardrail.cosmos_guardrail")
        # Punkt's trained abbreviations are a download too; untrained, it ends a sentence at every full stop.
        punkt = importlib.import_module("nltk.tokenize.punkt").PunktSentenceTokenizer()
        with mock.patch.dict(module.nltk.word_tokenize.__globals__, _get_punkt_tokenizer=lambda language: punkt):
            yield module
    finally:
        sys.path.remove(str(folder))
        for name in [name for name in sys.modules if name in VISION.split() or name.startswith("cosmos_guardrail")]:
            del sys.modules[name]


def add_wordnet(folder):
    corpus = folder / "blocklist/nltk_data/corpora/wordnet"
    corpus.mkdir(parents=True)
    for part in ("noun", "verb", "adj", "adv"):
        for name in (f"index.{part}", f"{part}.exc", f"data.{part}"):
            shutil.copy(WORDNET / name, corpus / name) if WORDNET.exists() else (corpus / name).touch()
    (corpus / "lexnames").write_text("".join(f"{n:02} file{n} 1\n" for n in range(45)))
    (corpus / "index.sense").touch()


def real_blocklist(module, folder):
    with mock.patch.object(module, "snapshot_download", return_value=str(folder)):
        module.profanity.MAX_NUMBER_COMBINATIONS = 1  # process-wide, and only ever raised
        return module.Blocklist()


def seconds(call, repeats):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main(prompt_path):
    rng, prompt = random.Random(0), read_prompt(prompt_path)

    def entry():
        return " ".join(
            "".join(rng.choices(string.ascii_lowercase, k=rng.randint(6, 10)))
            for _ in range(rng.choice([1, 1, 1, 2, 2, 3]))
        )

    with tempfile.TemporaryDirectory() as scratch, real_package(Path(scratch, "packages")) as module:
        folder = write_lists(Path(scratch), [entry() for _ in range(383)], [entry() for _ in range(1430)])
        add_wordnet(folder)
        real, ours, predicted = (
            real_blocklist(module, folder),
            vg.Guardrail(blocklist=folder),
            NvidiaMatcher(load_lists(folder)),
        )
        assert real.is_safe("loads WordNet")[0] and ours.check(prompt).safe and not predicted.find(prompt, "prompt")
        theirs = seconds(lambda: real.is_safe(prompt), 1)
        print(f"cosmos_guardrail: {theirs:.1f} s for {len(prompt):,} characters and 1,813 entries")
        tenfold = f"[{','.join([prompt] * 10)}]"
        for name, check in (("Guardrail", ours.check), ("--nvidia", lambda text: predicted.find(text, "prompt"))):
            once, longer = (seconds(lambda: check(text), 15) for text in (prompt, tenfold))  # noqa: B023
            print(f"{name}: {1000 * once:.1f} ms, {theirs / once:,.0f}x; 10x the text: {longer / once:.1f}x as long")


if __name__ == "__main__":
    main(sys.argv[1])
