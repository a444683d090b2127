"""The pocket model's language: 18 words, and a tokenizer that finds them in any text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from visualgen.pocket.world import COLOURS, MOTIONS, SUBJECTS, TIMES, Scene

VOCABULARY = {"subject": SUBJECTS, "colour": COLOURS, "time": TIMES, "motion": MOTIONS}
WORDS = SUBJECTS + COLOURS + TIMES + MOTIONS
SPECIAL = ("<|unknown|>", "<|system|>", "<|user|>", "<|im_end|>", "<|vision_start|>")
IDS = {token: index for index, token in enumerate(SPECIAL + WORDS)}
CHAT_TEMPLATE = "{% for message in messages %}<|{{ message['role'] }}|>{{ message['content'] }}{% endfor %}"

SYNONYMS = {
    "car": "cars|automobile|sedan|hatchback|coupe|taxi",
    "truck": "trucks|lorry|van",
    "robot": "robots|android|humanoid|droid|bot",
    "balloon": "balloons|airship",
    "red": "crimson|scarlet",
    "green": "emerald|lime",
    "blue": "azure|navy|cobalt",
    "yellow": "gold",
    "purple": "violet|lilac",
    "white": "ivory",
    "day": "daytime|daylight|noon|midday|morning|afternoon|sunny",
    "sunset": "dusk|sundown|twilight|evening|dawn|sunrise|golden hour",
    "night": "nighttime|midnight|moonlight|moonlit|after dark",
    "right": "rightwards?|forwards?",
    "left": "leftwards?|backwards?|reverses?|reversing",
    "jump": "jumps|jumping|hops?|hopping|bounces?|bouncing|leaps?|leaping",
    "rock": "rocks|boulders?|stones?|rockfall|landslide",
    "still": "parked|stationary|motionless|waits|waiting|idle",
}
# Phrases in which a known word describes something other than the subject or its motion.
ASIDES = (
    rf"(?:{'|'.join(COLOURS)}) (?:sky|skies|hills?|fields?|grass|lines?|dashes|markings|clouds?)",
    r"(?:from|on|at|in) (?:the )?(?:far |top |bottom |upper |lower )?(?:left|right)",
    r"(?:left|right)(?: of| side| edge| half| third| corner| next| beside| behind| in front|[ -]hand)",
    r"(?:left|right)(?=[ -]to[ -](?:left|right)\b)",
    r"(?:faces|facing) (?:left|right|forwards?)",
    r"(?:still|stationary) (?:camera|shot|image|picture)",
)


def build_tokenizer(
    ids: Mapping[str, int] = IDS, synonyms: Mapping[str, str] = SYNONYMS, asides: Sequence[str] = ASIDES
) -> Any:
    """Build a tokenizer that keeps only the known words of a text, each of them once."""
    known = rf"\b(?:{'|'.join(word for word in ids if word not in SPECIAL)})\b"
    rewrites = [(r"\\[nrt]|\s+", " ")]  # JSON prompts arrive with their line breaks escaped
    rewrites += [(rf"\b{aside}\b", " ") for aside in asides]
    rewrites += [(rf"\b(?:{others})\b", word) for word, others in synonyms.items()]
    rewrites += [(rf"({known})(?=.*?\b\1\b)", " ")]  # a word counts once, however long the prompt
    tokenizer = Tokenizer(models.WordLevel(dict(ids), unk_token=SPECIAL[0]))
    replacements = [normalizers.Replace(Regex(pattern), text) for pattern, text in rewrites]
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), *replacements])
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(known), behavior="removed", invert=True)
    tokenizer.add_special_tokens(list(SPECIAL))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token=SPECIAL[0], eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def token_ids(words: list[str], *, system: bool, ids: Mapping[str, int] = IDS) -> list[int]:
    """Return the ids that the tokenizer and the engine make of a prompt that holds these words."""
    tokens = ["<|user|>", *words, "<|im_end|>", "<|vision_start|>"]
    if system:
        tokens.insert(0, "<|system|>")
    return [ids[token] for token in tokens]


def draw_prompt(scene: Scene, rng: np.random.Generator, *, clip: bool, from_image: bool, terse: float) -> list[int]:
    """Draw a training prompt: some of the scene's words, in any order. `terse` is the chance to leave each out."""
    # Beside an image, people often name the motion alone. A still's prompt rarely names it.
    chance_to_omit_looks = 0.4 if from_image else terse
    chance_to_omit_motion = terse / 2 if clip else 0.7
    words = [word for word in (scene.subject, scene.colour, scene.time) if rng.uniform() >= chance_to_omit_looks]
    if rng.uniform() >= chance_to_omit_motion:
        words.append(scene.motion)
        if scene.motion == "rock" and rng.uniform() < 0.3:
            words.append("still")  # "a rock falls beside the parked car"
    rng.shuffle(words)
    return token_ids(words, system=bool(rng.integers(2)))
