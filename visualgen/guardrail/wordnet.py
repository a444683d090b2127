"""Noun lemmas from the WordNet that comes with NVIDIA's lists. Importing NLTK for this would take seconds."""

import zipfile
from functools import cached_property
from pathlib import Path

from visualgen.errors import ConfigError

ENDINGS = {
    "s": "",
    "ses": "s",
    "ves": "f",
    "xes": "x",
    "zes": "z",
    "ches": "ch",
    "shes": "sh",
    "men": "man",
    "ies": "y",
}


class Lemmas:
    def __init__(self, lists_folder: Path | None) -> None:
        corpora = lists_folder and lists_folder / "nltk_data/corpora"
        places = [corpora / "wordnet", corpora / "wordnet.zip"] if corpora else []
        self._source = next((place for place in places if place.exists()), None)

    def _lines(self, name: str) -> list[str]:
        assert self._source
        folder = self._source if self._source.is_dir() else zipfile.Path(self._source, "wordnet/")
        return (folder / name).read_text(encoding="utf-8").splitlines()

    @cached_property
    def _tables(self) -> tuple[set[str], dict[str, list[str]]]:
        try:
            nouns = {line.partition(" ")[0] for line in self._lines("index.noun")}
            return nouns, {words[0]: words[1:] for words in map(str.split, self._lines("noun.exc")) if words}
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise ConfigError(f"blocklist: cannot read WordNet in {self._source}: {error}") from None

    def readings(self, word: str) -> list[str]:
        """The shortest noun that `word` is a form of. Without WordNet, every form that its ending allows."""
        stems = [word.removesuffix(old) + new for old, new in ENDINGS.items() if word.endswith(old)]
        if not self._source:
            return [word, *stems] if word.islower() else [word]
        nouns, irregular = self._tables
        return [
            min((form for form in [word, *irregular.get(word, stems)] if form and form in nouns), key=len, default=word)
        ]
