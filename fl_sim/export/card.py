"""The model card, model-card.md: a model's origin, scores, preprocessing and limits."""

from fl_sim.data.decoding.volume import SOFT_TISSUE_WINDOW
from fl_sim.models.export_format import Description, Facts, Recalibration
from fl_sim.privacy.statement import describe_spent
from fl_sim.protocol.job import counting_notes
from fl_sim.protocol.plan import SERVER
from fl_sim.reports.score_tables import grade_table, positive_table, threshold_table
from fl_sim.reports.table_formats import Table, markdown, markdown_text
from fl_sim.settings.fields import validate
from fl_sim.tasks.task import Task
from fl_sim.utils.errors import with_and

_LIMITS = (
    "This is a research model, and no medical device. Its scores come from images set aside at "
    "the sites that trained it, unless they are said to be of an unseen domain. Test it on your "
    "own images before you rely on it, with `fl-sim evaluate`.",
    "It answers for every image, and cannot tell that an image is of another kind.",
)
_NO_PRIVACY = (
    "Weights can reveal something of the training images. No privacy guarantee is claimed."
)


def model_card(about: Description, task: Task, onnx_error: float | None) -> str:
    """Write the card in Markdown. `onnx_error` is None if the export has no ONNX file."""
    facts = about.facts
    warnings = list(about.warnings)
    tables = [_origin_table(about)]
    if facts and facts.positive:
        threshold = about.operating_point.threshold if about.operating_point else None
        tables.append(positive_table({facts.scored_on: facts.positive}, threshold))
    if facts and facts.scores:
        tables += task.card_tables(
            facts.scores, facts.scored_on, facts.at_threshold, about.examples
        )
    else:
        warnings.append("This very model has not been scored.")
    if facts and facts.grade_scores:
        tables.append(grade_table({facts.scored_on: facts.grade_scores}, about.classes))
    if about.ancestors:
        tables.append(_ancestors_table(about))
    if about.operating_point:
        owner = about.client or "all the clients"
        tables.append(threshold_table("Operating point", [(owner, about.operating_point)]))
    steps = enumerate(_steps(about, task), 1)
    blocks = [
        f"# Model card: {markdown_text(str(about.settings['method']))}",
        *(markdown_text(f"Warning: {text}") for text in warnings),
        markdown(tables).rstrip(),
        "## From an image to an answer",
        "\n".join(f"{number}. {markdown_text(step)}" for number, step in steps),
    ]
    if onnx_error is not None:
        blocks.append(_onnx_note(about, onnx_error))
    privacy = markdown_text(facts.privacy) if facts and facts.privacy else _NO_PRIVACY
    limits = [*_LIMITS, *task.card_limitations(), privacy]
    blocks += ["## Limits", "\n".join(f"- {limit}" for limit in limits)]
    return "\n\n".join(blocks) + "\n"


def _origin_table(about: Description) -> Table:
    is_shared = about.client == SERVER
    rows = []
    if about.date:
        rows.append(["Exported", f"{about.date}, by fl-sim {about.release}"])
    if about.run:
        rows.append(["Run", about.run])
    if about.round:
        rows.append(
            ["Round", str(about.round) if about.finished else f"{about.round}, not the last"]
        )
    rows.append(["Model of", "all the clients" if is_shared else about.client])
    rows.append(["Classes, in the order of the logits", ", ".join(about.classes)])
    if about.facts:
        rows.append(["Clients in the run", str(about.facts.clients)])
        whose = "Their" if is_shared else "Its"
        rows.append([f"{whose} {about.examples}s", _describe_images(about.facts)])
        rows += [[key, value] for key, value in about.facts.training.items() if value]
    if about.facts and about.facts.recalibration:
        rows.append(["Recalibrated", _describe_recalibration(about.facts.recalibration)])
    return Table("Origin", ["", "Value"], rows, counting_notes(about.examples))


def _describe_recalibration(recalibration: Recalibration) -> str:
    text = f"on {recalibration.images:,} validation images"
    if recalibration.test_errors:
        before, after = recalibration.test_errors
        text += f"; the test images' calibration error went from {before:.1f} to {after:.1f}"
    return text


def _ancestors_table(about: Description) -> Table:
    rows = [
        [
            ancestor.run or "not known",
            ancestor.method,
            str(ancestor.round or ""),
            "its export" if ancestor.is_export else "its run",
            describe_spent(ancestor),
        ]
        for ancestor in about.ancestors
    ]
    header = ["Run", "Method", "Round", "Continued from", "Privacy spent"]
    return Table("Descends from", header, rows, ["The oldest is first."])


def _describe_images(facts: Facts) -> str:
    sizes = facts.images
    text = f"{sizes.n_train:,} training, {sizes.n_val:,} validation, {sizes.n_test:,} test"
    if facts.noised_sizes:
        text += ", by noised counts in which a patient counts once"
    return text


def _steps(about: Description, task: Task) -> list[str]:
    """List the steps from an image file to a prediction, for a reader without this package."""
    pixels = about.preprocessing
    height, width = about.stored_size
    sizes = dict.fromkeys([f"{width} × {height}", f"{pixels.side} × {pixels.side}"])
    outputs, decision = task.describe_prediction(about.operating_point, len(about.positive) > 1)
    if about.examples != "image" and task.pools_bags:
        decision = f"{_pooling(about)} {decision}"
    decoding = "Decode it to 8-bit RGB, upright, with a grey image repeated in the three channels. "
    return [
        _slicing(about) if about.examples == "volume" else decoding + _grey_levels(about),
        f"Resize all of it, with no crop, to {' and then to '.join(sizes)} pixels: "
        f"{pixels.interpolation} with antialiasing, as Pillow does.",
        f"Divide by 255, subtract the mean {pixels.mean} and divide by the deviation {pixels.std}.",
        f"Give the network float32 values shaped (images, 3, {pixels.side}, {pixels.side}). "
        + outputs,
        decision,
    ]


def _slicing(about: Description) -> str:
    settings = validate(about.settings)
    centre, width = settings.window or SOFT_TISSUE_WINDOW
    planes = with_and(settings.axes) or (about.volumes.planes if about.volumes else "acquired")
    which = f"Take all its {planes} slices."
    if isinstance(settings.slices, int):
        which = (
            f"Take its {planes} slices from the first to the last that is not empty, divide them "
            f"into {settings.slices} equal spans along each axis, and keep each span's middle one."
        )
    channels = "A slice's grey levels fill all three channels."
    if about.volumes and about.volumes.channels > 1:
        names = with_and(about.volumes.channel_names) or f"its {about.volumes.channels} modalities"
        channels = f"The channels are {names}, in order, each scaled by itself. Any other is 0."
    return (
        f"Bring the volume to RAS+. Show CT through the window {centre:g},{width:g}, and scale "
        f"anything else between its 0.5th and 99.5th percentiles, to 8 bits. {which} The head, or "
        "else the front, is at the top, and the patient's left, or else the back, is at the left. "
        f"{channels} This is a 2D network, which sees one slice at a time."
    )


def _pooling(about: Description) -> str:
    if about.settings.get("pooling") != "attention":
        return "Average the logits of all the images of one example."
    return (
        "One more output, the last, is each image's attention score. Average the logits of one "
        "example's images, weighted by the softmax of those scores."
    )


def _grey_levels(about: Description) -> str:
    window = about.settings.get("window")
    if isinstance(window, list):
        return (
            f"Show DICOM, after its rescale, and 16-bit images through a linear window with the "
            f"centre {window[0]:g} and the width {window[1]:g}."
        )
    dicom = "rescale and VOI table or window" if about.dicom_decoding == "standard" else "window"
    return f"Scale {about.settings['bit_depth']}-bit values linearly, or by a DICOM file's {dicom}."


def _onnx_note(about: Description, error: float) -> str:
    text = (
        "`model.onnx` is the network alone, from `images` to `logits`, at fp32. On random inputs, "
        f"ONNX Runtime's logits were within {error:.1g} of PyTorch's."
    )
    if about.settings["precision"] == "bf16":
        text += " The scores above are at bf16, which rounds more."
    return text
