"""Checks for signs that the classes are not the ones that were meant."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fl_sim.data.cache import ImageCache
from fl_sim.data.selections import ClientData, Selection
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import listing
from fl_sim.utils.names import name_key

ONE_CLASS = "one-class"
"""The code of a diagnostic whose clients have training images of only one class."""
# Shorter words can differ by one letter, and still be different words.
_MIN_LENGTH_FOR_DROPPED_LETTER = 6
_MIN_LENGTH_FOR_WRONG_LETTER = 8
_OPPOSITES = (("macro", "micro"), ("inter", "intra"))  # each pair in alphabetical order
_MANY_CLASSES = 10
_RUNNING_NUMBER = re.compile(r"(study|series|visit|exam|scan|patient|case)[ _-]?[0-9]+")


def diagnose_class_names(classes: Sequence[str]) -> list[Diagnostic]:
    """Warn of classes that look like misspellings of others, or like several others joined."""
    return _diagnose_spellings(classes) + _diagnose_joined_names(classes)


def _diagnose_spellings(classes: Sequence[str]) -> list[Diagnostic]:
    pairs = [f"'{first}' and '{second}'" for first, second in _near_spellings(classes)]
    if not pairs:
        return []
    text = (
        f"these are different classes, though they are spelt nearly alike: "
        f"{'; '.join(pairs[:8])}. If a pair is one class, give it one name."
    )
    return [Diagnostic.warning("near-spellings", text)]


def _diagnose_joined_names(classes: Sequence[str]) -> list[Diagnostic]:
    known = set(map(name_key, classes))
    for name in classes:
        for separator in set(re.findall(r"\s*[^\w\s]+\s*|_| and | und | et ", name_key(name))):
            parts = name_key(name).split(separator)
            is_handled = separator.strip() in set("+&/;")  # the label reader warns of these
            if not is_handled and len(set(parts)) > 1 and known.issuperset(parts):
                text = (
                    f"'{name}' is one class, though it joins other classes with '{separator}'. If "
                    "it means several, join them with | and give `--task multi-label`."
                )
                return [Diagnostic.warning("unknown-separator", text)]
    return []


def _near_spellings(classes: Sequence[str]) -> list[tuple[str, str]]:
    """Pair the names that share a key. Comparing every pair would be slow for many classes."""
    first_with_key: dict[str, str] = {}
    similar = {}
    for name in classes:
        first = first_with_key.setdefault("".join(_words(name)), name)
        if first != name:
            similar[name] = first
    first_with_pattern: dict[str, str] = {}
    for name in classes:
        for shorter, patterns in _typo_keys(_words(name)):
            others = [first_with_key.get(shorter, name)]
            others += [first_with_pattern.setdefault(pattern, name) for pattern in patterns]
            for other in others:
                if other != name and similar.get(other) != name:
                    similar.setdefault(name, other)
    pairs = sorted((min(pair), max(pair)) for pair in similar.items())
    return [pair for pair in pairs if not _are_opposites(*map(name_key, pair))]


def _are_opposites(first: str, second: str) -> bool:
    return any(one in first and first.replace(one, other) == second for one, other in _OPPOSITES)


def _words(name: str) -> list[str]:
    """Split a name into words. The only punctuation kept is a sign, a comparison or a decimal."""
    plain = _RUNNING_NUMBER.sub(r"\1", name_key(name))
    return re.findall(r"[^\W\d_]+|[0-9]+(?:[.,_ -][0-9]+)*|[+<>=±]|-$|^-", plain) or [plain]


def _typo_keys(words: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield the key without each letter in turn, and patterns for a wrong or a swapped letter."""
    for index, word in enumerate(words):
        if not word.isalpha() or len(word) < _MIN_LENGTH_FOR_DROPPED_LETTER:
            continue
        before, after = "".join(words[:index]), "".join(words[index + 1 :])
        for cut in range(1, len(word)):  # not the first letter, which can negate, as in atypical
            start, end = before + word[:cut], word[cut + 1 :] + after
            patterns = []
            if len(word) >= _MIN_LENGTH_FOR_WRONG_LETTER:
                swapped = "".join(sorted(word[cut : cut + 2]))
                patterns = [f"{start}?{end}", f"{start}({swapped}){word[cut + 2 :]}{after}"]
            yield start + end, patterns


def diagnose_class_counts(images: ImageCache) -> list[Diagnostic]:
    """Warn if there are many classes, and most have only one or two images."""
    classes, count = len(images.classes), len(images.labels)
    sizes = np.bincount(images.label_pairs()[1], minlength=classes)
    if classes < _MANY_CLASSES or np.median(sizes) > 2:
        return []
    text = (
        f"there are {classes:,} classes in {count:,} images, and most have one or two. The labels "
        "may be ids or measurements: name the right column or folder in `columns`."
    )
    return [Diagnostic.warning("too-many-classes", text)]


def diagnose_site_classes(held: Mapping[str, Sequence[str]]) -> list[Diagnostic]:
    """Warn of classes that only one site has. `held` lists the classes of each site."""
    holders = Counter(name_key(name) for names in held.values() for name in names)
    lone = [
        f"'{name}' ({site})"
        for site, names in held.items()
        for name in names
        if holders[name_key(name)] == 1
    ]
    if len(held) < 2 or not lone:
        return []
    text = (
        f"only one site has each of these classes: {listing(lone)}. A model can then tell the "
        "class by the site, and not by the image. If one is misnamed, rename it."
    )
    return [Diagnostic.warning("class-of-one-site", text)]


def diagnose_split_classes(
    clients: Mapping[str, ClientData], classes: Sequence[str], has_predefined_test: bool
) -> list[Diagnostic]:
    """Warn of classes that are never trained on, or that the data's own split never tests."""
    trained = {name for data in clients.values() for name in classes_in(data["train"], classes)}
    tested = {name for data in clients.values() for name in classes_in(data["test"], classes)}
    untrained = [name for name in classes if name in tested and name not in trained]
    untested = [name for name in classes if name in trained and name not in tested]
    diagnostics = []
    if untrained:
        text = f"the test images have classes that no training image has: {listing(untrained)}."
        diagnostics.append(Diagnostic.warning("class-of-one-split", text))
    if has_predefined_test and untested:
        text = f"no test image has these classes, so no score covers them: {listing(untested)}."
        diagnostics.append(Diagnostic.warning("class-of-one-split", text))
    return diagnostics


def diagnose_one_class_clients(clients: Sequence[str]) -> list[Diagnostic]:
    if not clients:
        return []
    text = (
        f"the training images of {listing(clients)} are all of one class. A model of such a "
        "client's own gives that answer for every image, and its accuracy there says nothing. "
        "Give it a model that all the clients share."
    )
    return [Diagnostic(ONE_CLASS, "warning", text, clients=tuple(clients))]


def classes_in(images: Selection, classes: Sequence[str]) -> list[str]:
    return [classes[label] for label in np.unique(images.of_each_class(classes)[1]).tolist()]
