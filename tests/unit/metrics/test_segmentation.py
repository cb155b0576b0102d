"""The scores of masks, against hand-worked cases, SciPy's intervals and MONAI."""

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from fl_sim.metrics.differences import difference
from fl_sim.metrics.mask_measurements import Measurements, measure
from fl_sim.metrics.segmentation import DICE, FALSE_ALARMS, HD95, IOU, MISSES
from fl_sim.metrics.state import Predictions, SummedState, pooled
from fl_sim.tasks.segmentation import Segmentation

TASK = Segmentation()


def scored(pairs, classes=2, patients=None, spacing=None):
    rows = [
        measure(*(list(m) if spacing else [m] for m in pair), classes, spacing) for pair in pairs
    ]
    numbers = np.arange(len(rows))
    patients = numbers if patients is None else np.array(patients)
    return Predictions(TASK, np.array(rows), np.zeros((len(rows), classes)), numbers, patients)


def bar(start, end):
    mask = np.zeros((1, 20), np.uint8)
    mask[0, start:end] = 1
    return mask


def blobs(rng, shape):
    """Two structures in several pieces, with holes."""
    field = ndimage.gaussian_filter(rng.normal(size=shape), 1.5)
    return np.digitize(field / field.std(), [0.3, 1.2]).astype(np.uint8)


def random_pairs(count, shape=(24, 30)):
    rng = np.random.default_rng(0)
    pairs = [(blobs(rng, shape), blobs(rng, shape)) for _ in range(count)]
    pairs[0][0][pairs[0][0] == 2] = 0  # a miss
    pairs[1][1][pairs[1][1] == 1] = 0  # a false alarm
    return pairs


def test_a_case_worked_by_hand():
    nothing = bar(0, 0)
    state = scored(
        [(bar(2, 8), bar(0, 4)), (nothing, bar(0, 4)), (bar(0, 1), nothing), (nothing, nothing)]
    )
    assert DICE.value(state) == pytest.approx((2 * 2 / 10 + 0) / 2 * 100)
    assert IOU.value(state) == pytest.approx((2 / 8 + 0) / 2 * 100)
    assert HD95.value(state) == pytest.approx(np.percentile([0, 0, 1, 2, 3, 4], 95), abs=1e-4)
    assert (MISSES.events(state), FALSE_ALARMS.events(state)) == ((1, 2), (1, 2))


def test_predicting_nothing_scores_nothing_however_many_images_are_empty():
    state = scored([(bar(0, 0), bar(0, 4 * (number < 7))) for number in range(20)])
    assert (DICE.value(state), HD95.value(state), FALSE_ALARMS.value(state)) == (0, None, 0)
    assert "never finds" in TASK.evaluation_warnings(state, ("0", "1"))[0]


def test_marking_everything_gets_a_warning_however_large_the_structure():
    state = scored([(bar(0, 20), bar(0, 14 + number % 3)) for number in range(20)])
    assert DICE.value(state) > 80
    assert "marking the whole image" in TASK.evaluation_warnings(state, ("0", "1"))[0]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("shape", "spacing"), [((24, 30), None), ((8, 12, 14), (3.0, 0.7, 0.5))])
def test_scores_agree_with_monai(shape, spacing):
    from monai import metrics

    pairs = random_pairs(6, shape)
    ours = scored(pairs, 3, spacing=spacing)
    predicted, true = (
        torch.nn.functional.one_hot(torch.tensor(np.array(masks)).long(), 3).movedim(-1, 1)
        for masks in zip(*pairs, strict=True)
    )
    theirs = {
        DICE: 100 * metrics.compute_dice(predicted, true, include_background=False),
        IOU: 100 * metrics.compute_iou(predicted, true, include_background=False),
        HD95: metrics.compute_hausdorff_distance(predicted, true, percentile=95, spacing=spacing),
    }
    for metric, expected in theirs.items():
        values, counts = metric.scored(ours)
        assert (counts > 0).tolist() == expected.isfinite().tolist()
        assert values[counts > 0] == pytest.approx(expected.numpy()[counts > 0], abs=1e-4)
        means = expected.where(expected.isfinite(), torch.nan).nanmean(dim=0)
        assert metric.value(ours) == pytest.approx(float(means.mean()), abs=1e-3)


def test_the_sites_sums_give_the_scores_and_intervals_of_all_their_images():
    everyone = scored(random_pairs(12), 3, patients=np.arange(12) // 2)
    sites = [everyone.subset(np.arange(4)), everyone.subset(np.arange(4, 12))]
    sums = pooled([SummedState(TASK, TASK.tables(site)) for site in sites])
    assert TASK.assess(sums, "abc") == TASK.assess(everyone, "abc")
    assert (sums.images, sums.patient_size) == (12, pytest.approx(2))


def test_an_interval_counts_patients_and_not_images():
    pairs = [(bar(0, 4 + number), bar(0, 12)) for number in range(8)] * 4
    distances = HD95.scored(scored(pairs[:8])).values[:, 0]
    expected = stats.t.interval(0.95, 7, distances.mean(), stats.sem(distances))
    assert HD95.estimate(scored(pairs, patients=list(range(8)) * 4))[1:] == pytest.approx(
        expected, abs=1e-3
    )
    assert DICE.estimate(scored(pairs, patients=list(range(8)) * 4)) == pytest.approx(
        DICE.estimate(scored(pairs[:8])), abs=1e-3
    )


def test_the_interval_of_dice_covers_the_truth():
    rng = np.random.default_rng(0)
    rows = scored([(bar(0, end), bar(0, 10)) for end in range(11)])
    chances = np.array([6, 1, 1, 1, 2, 2, 4, 8, 15, 30, 30]) / 100  # mostly good, with some misses
    truth = chances @ DICE.scored(rows).values[:, 0]
    covered = 0
    for _ in range(300):
        sample = rows.logits[np.repeat(rng.choice(11, 40, p=chances), 2)]
        state = Predictions(TASK, sample, sample[:, :2], np.arange(80), np.arange(80) // 2)
        _, low, high = DICE.estimate(state)
        covered += low <= truth <= high
    assert covered >= 0.9 * 300


def test_one_patient_moves_each_noised_table_by_at_most_its_scale():
    layout = TASK.noised_layout(3)
    everyone = scored(random_pairs(12), 3, patients=[0, 0, 0, 0, 0, 1, 2, 2, 3, 4, 5, 5])
    whole = layout.tally(everyone)
    for patient in range(6):
        rest = layout.tally(everyone.subset(everyone.patients != patient))
        for name in layout.names("test", "dice"):
            assert np.linalg.norm((whole[name] - rest[name]) / layout.scale(name)) <= 1 + 1e-9


def test_a_preview_is_the_predicted_mask_or_a_coarser_one():
    noise = np.random.default_rng(0).integers(0, 2, (300, 300), np.uint8)
    masks = Measurements(scored([(bar(2, 8), bar(0, 4)), (noise, noise)]).logits)
    assert masks.preview(0)[1].tolist() == bar(2, 8).tolist()
    assert masks.preview(1)[1].tolist() == noise[::4, ::4].tolist()


def test_the_loss_is_cross_entropy_plus_dice():
    logits = torch.randn(2, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    targets = torch.zeros(2, 4, 4, dtype=torch.long)
    targets[0, :2] = 1
    entropy = torch.nn.functional.cross_entropy(logits, targets)
    predicted = logits.softmax(dim=1)[:, 1]
    overlap = predicted[0, :2].sum()
    of_each = (1 - 2 * overlap / (predicted[0].sum() + 8)) / 2  # the empty image adds nothing
    of_batch = 1 - 2 * overlap / (predicted.sum() + 8)
    assert TASK.loss(logits, targets, None) == pytest.approx(entropy + (of_each + of_batch) / 2)
    assert TASK.separable_loss(logits, targets) == pytest.approx(entropy + of_each)


def two_structures(found, count=12):
    """The first is always there and found. The second is in four images, and found or not."""
    pairs = []
    for number in range(count):
        true = bar(0, 8) + 2 * bar(10, 14) * (number < 4)
        pairs.append((bar(0, 7 + number % 2) + 2 * bar(10, 12) * (found and number < 4), true))
    return scored(pairs, 3)


def test_a_structure_that_was_always_missed_in_few_images_still_widens_the_interval():
    state = two_structures(found=False)
    value, _, high = DICE.estimate(state)
    assert high - value >= DICE.of_structure(1).estimate(state).high / 2 > 20
    assert MISSES.value(state) == pytest.approx(100 * 4 / 16) and MISSES.events(state) == (4, 16)


def test_hd95_is_not_compared_between_models_that_miss_different_structures():
    finds, misses = two_structures(found=True), two_structures(found=False)
    assert HD95.value(misses) < HD95.value(finds)
    assert difference(HD95, [misses], [finds]) is None
    assert difference(DICE, [misses], [finds]).value < 0
