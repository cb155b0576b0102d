"""Signs that the classes are not the ones that were meant."""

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
_SHORTEST_WORD, _SHORTEST_MISTYPED = 5, 8
_FEWEST_CLASSES = 10
_RUNNING_NUMBER = re.compile(r"(study|series|visit|exam|scan|patient|case)[ _-]?[0-9]+")


def about_names(classes: Sequence[str]) -> list[Diagnostic]:
    found = []
    pairs = [f"'{one}' and '{other}'" for one, other in _near_spellings(classes)]
    if pairs:
        text = (
            f"these are different classes, though they are spelt nearly alike: "
            f"{'; '.join(pairs[:8])}. If a pair is one class, give it one name."
        )
        found.append(Diagnostic.warning("near-spellings", text))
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
                return [*found, Diagnostic.warning("unknown-separator", text)]
    return found


def _near_spellings(classes: Sequence[str]) -> list[tuple[str, str]]:
    """Pair the names that share a key. Comparing every pair would be slow for many classes."""
    first = {_key(_words(name)): name for name in reversed(classes)}
    pairs = {name: first[key] for name in classes if first[key := _key(_words(name))] != name}
    mistyped: dict[str, str] = {}
    for name in classes:
        for shorter, masked in _slips(_words(name)):
            others = [first.get(shorter, name), *(mistyped.setdefault(key, name) for key in masked)]
            for other in others:
                if other != name and pairs.get(other) != name:
                    pairs.setdefault(name, other)
    return sorted((min(pair), max(pair)) for pair in pairs.items())


def _words(name: str) -> list[str]:
    """Drop the punctuation, but for a sign, a comparison or a decimal point, which can matter."""
    plain = _RUNNING_NUMBER.sub(r"\1", name_key(name))
    return re.findall(r"[^\W\d_]+|[0-9]+(?:[.,_ -][0-9]+)*|[+<>=±]|-$|^-", plain) or [plain]


def _key(words: list[str]) -> str:
    return "".join(words)


def _slips(words: list[str]) -> Iterator[tuple[str, list[str]]]:
    """For each letter, yield the key without it, and the keys that hide a wrong or swapped one."""
    for at, word in enumerate(words):
        if not word.isalpha() or len(word) <= _SHORTEST_WORD:
            continue
        before, after = _key(words[:at]), _key(words[at + 1 :])
        for cut in range(1, len(word)):  # a first letter can negate, as in atypical
            start, end = before + word[:cut], word[cut + 1 :] + after
            swapped = "".join(sorted(word[cut : cut + 2]))
            masked = [f"{start}?{end}", f"{start}({swapped}){word[cut + 2 :]}{after}"]
            yield start + end, masked if len(word) >= _SHORTEST_MISTYPED else []


def about_counts(images: ImageCache) -> list[Diagnostic]:
    classes, count = len(images.classes), len(images.labels)
    sizes = np.bincount(images.label_pairs()[1], minlength=classes)
    if classes < _FEWEST_CLASSES or np.median(sizes) > 2:
        return []
    text = (
        f"there are {classes:,} classes in {count:,} images, and most have one or two. The labels "
        "may be ids or measurements: name the right column or folder in `columns`."
    )
    return [Diagnostic.warning("too-many-classes", text)]


def about_sites(held: Mapping[str, Sequence[str]]) -> list[Diagnostic]:
    """Warn of classes that only one site has. `held` has each site's, as the data names sites."""
    holders = Counter(name_key(name) for own in held.values() for name in own)
    lone = [
        f"'{name}' ({site})"
        for site, own in held.items()
        for name in own
        if holders[name_key(name)] == 1
    ]
    if len(held) < 2 or not lone:
        return []
    text = (
        f"only one site has each of these classes: {listing(lone)}. A model can then tell the "
        "class by the site, and not by the image. If one is misnamed, rename it."
    )
    return [Diagnostic.warning("class-of-one-site", text)]


def about_splits(
    clients: Mapping[str, ClientData], classes: Sequence[str], is_prescribed: bool
) -> list[Diagnostic]:
    """Warn of classes that are never trained on, or that the data's own split never tests."""
    trained, tested = (
        {name for data in clients.values() for name in classes_in(data[split], classes)}
        for split in ("train", "test")
    )
    found = []
    if untrained := [name for name in classes if name in tested - trained]:
        text = f"the test images have classes that no training image has: {listing(untrained)}."
        found.append(Diagnostic.warning("class-of-one-split", text))
    if is_prescribed and (untested := [name for name in classes if name in trained - tested]):
        text = f"no test image has these classes, so no score covers them: {listing(untested)}."
        found.append(Diagnostic.warning("class-of-one-split", text))
    return found


def about_single_classes(clients: Sequence[str]) -> list[Diagnostic]:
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
