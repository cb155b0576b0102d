"""model-card.md: what a model is, how it fared, how to feed it, and what it cannot do."""

from fl_sim.export.description import Description, Facts
from fl_sim.protocol.plan import SERVER
from fl_sim.reports.score_tables import threshold_table
from fl_sim.reports.table_formats import Table, markdown, markdown_text
from fl_sim.tasks.task import Task

_LIMITS = (
    "This is a research model, and no medical device. Its scores come from images set aside at "
    "the sites that trained it, unless they are said to be of an unseen domain. Test it on your "
    "own images before you rely on it.",
    "It answers for every image, and cannot tell that an image is of another kind.",
)
_NO_PRIVACY = (
    "Weights can reveal something of the training images. No privacy guarantee is claimed."
)


def model_card(about: Description, task: Task, onnx_error: float | None) -> str:
    facts, point = about.facts, about.operating_point
    privacy = facts.privacy if facts else ""
    tables = [_origin(about, facts)]
    if facts and facts.scores:
        tables += task.card_tables(facts.scores, facts.scored_on, facts.at_threshold)
    tables += (
        [threshold_table("Operating point", [(about.client or "all the clients", point)])]
        if point
        else []
    )
    unscored = [] if facts and facts.scores else ["This very model has not been scored."]
    warnings = [f"Warning: {text}" for text in (*about.warnings, *unscored)]
    steps = [f"{at}. {markdown_text(step)}" for at, step in enumerate(_steps(about, task), 1)]
    limits = *_LIMITS, *task.card_limits(), markdown_text(privacy) or _NO_PRIVACY
    blocks = [
        f"# Model card: {markdown_text(str(about.settings['method']))}",
        *map(markdown_text, warnings),
        markdown(tables).rstrip(),
        "## From an image to an answer",
        "\n".join(steps),
        *([] if onnx_error is None else [_onnx(about, onnx_error)]),
        "## Limits",
        "\n".join(f"- {limit}" for limit in limits),
    ]
    return "\n\n".join(blocks) + "\n"


def _origin(about: Description, facts: Facts | None) -> Table:
    rows: dict[str, object] = {
        "Exported": about.date and f"{about.date}, by fl-sim {about.release}",
        "Run": about.run,
        "Round": about.round and f"{about.round}{'' if about.finished else ', not the last'}",
        "Model of": "all the clients" if about.client == SERVER else about.client,
        "Classes, in the order of the logits": ", ".join(about.classes),
    }
    if facts:
        held = facts.images
        rows |= {
            "Clients in the run": facts.clients,
            "Their images" if about.client == SERVER else "Its images": (
                f"{held.n_train:,} training, {held.n_val:,} validation, {held.n_test:,} test"
                + (
                    ", by noised counts in which a patient counts once"
                    if facts.noised_sizes
                    else ""
                )
            ),
            **facts.training,
        }
    return Table("Origin", ["", "Value"], [[key, str(one)] for key, one in rows.items() if one])


def _steps(about: Description, task: Task) -> list[str]:
    pixels, (height, width) = about.preprocessing, about.stored_size
    sizes = dict.fromkeys([f"{width} × {height}", f"{pixels.side} × {pixels.side}"])
    outputs, decision = task.describe_prediction(about.operating_point)
    return [
        "Decode it to 8-bit RGB, upright, with a grey image repeated in the three channels. "
        + _grey_levels(about),
        f"Resize all of it, with no crop, to {' and then to '.join(sizes)} pixels: "
        f"{pixels.interpolation} with antialiasing, as Pillow does.",
        f"Divide by 255, subtract the mean {pixels.mean} and divide by the deviation {pixels.std}.",
        f"Give the network float32 values shaped (images, 3, {pixels.side}, {pixels.side}). "
        + outputs,
        decision,
    ]


def _grey_levels(about: Description) -> str:
    if isinstance(window := about.settings.get("window"), list):
        return (
            f"Show DICOM, after its rescale, and 16-bit images through a linear window with the "
            f"centre {window[0]:g} and the width {window[1]:g}."
        )
    own = "rescale and VOI table or window" if about.dicom_decoding == "standard" else "window"
    return f"Scale {about.settings['bit_depth']}-bit values linearly, or by a DICOM file's {own}."


def _onnx(about: Description, error: float) -> str:
    rounded = about.settings["precision"] == "bf16"
    return (
        "`model.onnx` is the network alone, from `images` to `logits`, at fp32. On random inputs, "
        f"ONNX Runtime's logits were within {error:.1g} of PyTorch's."
    ) + " The scores above are at bf16, which rounds more." * rounded
