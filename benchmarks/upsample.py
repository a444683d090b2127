"""Times one whole prompt under each way of decoding it, and checks that all of them write the same tokens.

python -m benchmarks.upsample [fresh] [sampled] [revision] [--model M] [--from PROMPT.json] [--first_answers]
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.repetition import UncheckedWriter
from tests.upsample.plain import SMALL_MODEL, generate
from visualgen.kernels.measure import device_name
from visualgen.upsample.api import read_source
from visualgen.upsample.batch import DecodeRequest
from visualgen.upsample.decoder import DecodeStep, SpeculativeDecoder
from visualgen.upsample.layout import expand
from visualgen.upsample.leaves import LeafWriter
from visualgen.upsample.model import LanguageModel, find_folder
from visualgen.upsample.revise import revise

SENTENCE = "a red car on a road at sunset"
CHANGE = "the same, at night"

Rounds = list[Sequence[DecodeRequest]]
Answers = list[list[int]]
Method = Callable[[Rounds], tuple[Answers, str]]  # with a note on the work that it took


def record(model: LanguageModel, job: str, source: Path, writer: type[LeafWriter]) -> tuple[Rounds, Answers]:
    """Record what a real call asks of its decoder, and gets. This also warms the model up."""
    rounds: Rounds = []
    answers: Answers = []

    def decode(requests: Sequence[DecodeRequest]) -> Answers:
        rounds.append(requests)
        answers.extend(SpeculativeDecoder(model.network, model.make_drafter())(requests))
        return answers[-len(requests) :]

    if job == "revision":
        revise(writer(model, decode), CHANGE, read_source(source))
    else:
        temperature = 1.0 if job == "sampled" else 0.0
        expand(writer(model, decode, temperature=temperature), SENTENCE, "image")
    return rounds, answers


def decode_with_ours(model: LanguageModel, rounds: Rounds, *, max_sequences: int, drafts: bool) -> tuple[Answers, str]:
    steps: list[DecodeStep] = []
    decoder = SpeculativeDecoder(
        model.network, model.make_drafter() if drafts else None, max_sequences, on_step=steps.append
    )
    answers = [answer for requests in rounds for answer in decoder(requests)]
    per_step = sum(map(len, answers)) / sum(len(step.batch.sequence_ids) for step in steps)
    read = sum(len(step.batch.tokens) for step in steps)
    return answers, f"{per_step:.2f} tokens a step, {read} tokens read in {len(steps)} passes"


def decode_with_stock(stock: torch.nn.Module, rounds: Rounds, **options: int) -> tuple[Answers, str]:
    passes: list[None] = []
    with stock.register_forward_hook(lambda *arguments: passes.append(None)):
        answers = [generate(stock, request, **options) for requests in rounds for request in requests]
    return answers, f"{sum(map(len, answers)) / len(passes):.2f} tokens a step"


def repetition(texts: Answers) -> float:
    """Measure the share of runs of four tokens that already stand earlier in the same text."""
    runs = [list(zip(text, text[1:], text[2:], text[3:], strict=False)) for text in texts]
    return 1 - sum(len(set(own)) for own in runs) / sum(map(len, runs))


def compare(
    methods: dict[str, Method], rounds: Rounds, wanted: Answers, turns: int, clock: Callable[[], float]
) -> None:
    """Time each method, and print its speed against the first. Only the batched ones, which are quick, run again."""
    schedule = list(methods)
    for _ in range(turns - 1):
        schedule += [name for name in methods if "batched" in name]
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    notes = {}
    for name in schedule:
        start = clock()
        answers, note = methods[name](rounds)
        seconds[name].append(clock() - start)
        print(f"  ({name}: {seconds[name][-1]:.2f} s)", file=sys.stderr)
        same = sum(answer == right for answer, right in zip(answers, wanted, strict=True))
        notes[name] = f"{note}, {same} of {len(wanted)} answers the same"
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    baseline = medians[schedule[0]]
    for name, median in medians.items():
        gain = medians[name.removesuffix(", drafts")] / median
        speed = baseline / median
        print(f"  {name:18} {median:6.2f} s {speed:6.2f}x, drafts {gain:.2f}x, {notes[name]}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["fresh", "sampled", "revision"])
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--from", dest="source", type=Path, default=Path("assets/prompts/drive.json"))
    parser.add_argument("--only_batched", action="store_true")
    parser.add_argument("--first_answers", action="store_true", help="do not write leaves again that repeat others")
    parser.add_argument("--turns", type=int, default=3, help="of the batched runs, whose median counts")
    parser.add_argument("--cpu_time", action="store_true", help="for one thread on a machine that has other work")
    return parser.parse_args()


def main() -> None:
    """Record each job's requests once, and then time each way of decoding them."""
    options = parse_arguments()
    model = LanguageModel(options.model, "cpu")
    print(f"{options.model} on {device_name('cpu')}, {torch.get_num_threads()} threads")
    for job in options.jobs:
        rounds, answers = record(model, job, options.source, UncheckedWriter if options.first_answers else LeafWriter)
        last_round = rounds[-1]
        all_tokens = [token for answer in answers for token in answer]
        print(
            f"{job}: {len(answers)} answers, {len(all_tokens)} tokens; repetition {repetition(answers):.1%} "
            f"within a leaf, {repetition([all_tokens]):.1%} within the prompt"
        )
        if job == "revision":  # a model that only copies is easy to draft for, too
            pairs = zip(last_round, answers[-len(last_round) :], strict=True)
            changed = sum(model.decode(request.source) != model.decode(answer).strip() for request, answer in pairs)
            print(f"  the model changed {changed} of {len(last_round)} leaves")
        methods: dict[str, Method] = {}
        if job != "sampled" and not options.only_batched:  # its random numbers would give another text
            stock = AutoModelForCausalLM.from_pretrained(find_folder(options.model), dtype=torch.float32)
            generate(stock, last_round[0])  # to warm it up
            methods["generate"] = partial(decode_with_stock, stock)
            methods["generate, drafts"] = partial(decode_with_stock, stock, prompt_lookup_num_tokens=10)
        batch_sizes = {"alone": 1, "batched": SpeculativeDecoder.max_sequences}
        if options.only_batched:
            del batch_sizes["alone"]
        for name, max_sequences in batch_sizes.items():
            methods[name] = partial(decode_with_ours, model, max_sequences=max_sequences, drafts=False)
            methods[f"{name}, drafts"] = partial(decode_with_ours, model, max_sequences=max_sequences, drafts=True)
        compare(methods, rounds, answers, options.turns, time.process_time if options.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
