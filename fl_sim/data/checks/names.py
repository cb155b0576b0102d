"""Guessing what folders, files and columns hold from their names."""

import re
from collections import Counter
from collections.abc import Collection

from fl_sim.data.partitions.samples import split_code

_MASK = r"masks?|seg(ment(ation)?)?s?|gt|ground[ _-]?truths?|annotations?|labels?"
MASK_FOLDER = re.compile(rf"(.*[ _-])?({_MASK})(tr|ts|[ _-].*)?", re.IGNORECASE)
MASK_AFFIX = re.compile(rf"[ _.-]({_MASK})([ _-]?[0-9]{{1,2}})?$|^({_MASK})[ _.-]", re.IGNORECASE)
_IMAGES = re.compile(r"(jpeg)?(images?|imgs?)(tr|ts)?|scans|originals?", re.IGNORECASE)
_DIAGNOSIS = re.compile(
    r"benign|malign\w*|(ab)?normal|positive|negative|healthy|controls?|cancer|tumou?r|covid.*"
    r"|pneumonia|diseased?|sick|yes|no",
    re.IGNORECASE,
)
_PATIENT = re.compile(r"(patient|pat|pt|case|subject|subj|sub|person|mrn)[ _#-]*[0-9]+", re.I)
_STUDY = re.compile(r"(study|series|slide)[ _#-]*[0-9]|tcga-|([0-9]+\.){4}", re.I)
_SERIAL = re.compile(
    r"(?!n[0-9]{8}$|class|label|cat|grade|type|site|cent|hosp|dom|client|lab)"
    r"(p[ _-]?(?=[0-9]+$)|[a-z_-]{0,12}(?=[0-9]{3,}$))|(?=[0-9a-f-]{10,}$)",
    re.IGNORECASE,
)
_MIN_SERIALS = 5
_ID_COLUMN = re.compile(
    r"patient|subj|participant|^(pat|pt|p|person|case|lesion|study|slide)(id|no|nr|number|uid|code)?$"
    r"|mrn|empi|medicalrecord|accession|studyinstanceuid|^(nhs|hospital)(no|number)$"
)
_ATTRIBUTE = re.compile(
    r"age|sex|gender|position|orientation|weight|size|height|birth|dob|date|race|ethnic|type|status"
    r"|class|group|label|outcome|location|state"
)


def means_images(folder: str) -> bool:
    return _IMAGES.fullmatch(folder) is not None


def split_meant(folder: str) -> int | None:
    """Return the split that a folder's name means, as with train_images, Test Set or test1."""
    return split_code(re.sub(r"images?|imgs?|data|set|input|seg|[0-9 _-]", "", folder, flags=re.I))


def like_diagnoses(folders: Collection[str]) -> bool:
    """Say whether at least half of the names are words such as benign or normal."""
    return 2 * sum(_DIAGNOSIS.fullmatch(name) is not None for name in folders) >= len(folders)


def is_patient(name: str) -> bool:
    return _PATIENT.fullmatch(name) is not None or re.fullmatch(r"[Pp][0-9]{2,}", name) is not None


def like_patients(folders: Collection[str]) -> bool:
    """Say whether most folders are named as patients, or many are serials with one prefix."""
    explicit = [name for name in folders if _PATIENT.match(name) or _STUDY.match(name)]
    if 2 * len(explicit) > len(folders):
        return True
    if all(_is_class_number(name, len(folders)) for name in folders):
        return False
    prefixes = Counter(match[0] for match in map(_SERIAL.match, folders) if match)
    return max(prefixes.values(), default=0) >= max(_MIN_SERIALS, len(folders) / 2)


def _is_class_number(name: str, classes: int) -> bool:
    return name.isdecimal() and len(name) < 9 and int(name) <= 2 * classes


def named_as_patients(names: Collection[str]) -> list[str]:
    """List the names that say outright that they are patients, if more than a few do."""
    found = [name for name in names if _PATIENT.match(name)]
    return found if len(found) >= min(_MIN_SERIALS, len(names) / 2 + 1) else []


def is_patients_id(column: str) -> bool:
    """Say whether a column's name suggests a patient's id, and not an attribute such as age."""
    plain = re.sub(r"[\W_]", "", column).lower()
    return bool(_ID_COLUMN.search(plain)) and not _ATTRIBUTE.search(plain.replace("image", ""))


def is_part_of_a_patient(column: str) -> bool:
    """Say whether a column's name suggests something of which one patient may have several."""
    return bool(re.search(r"lesion|study|series|slide|accession|visit|exam|eye", column, re.I))
