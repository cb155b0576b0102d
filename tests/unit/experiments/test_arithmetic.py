import pytest
from arithmetic import count_operations
from samples import prepare
from workloads import SMALL, generate

# vit_mini's multiplications for one image of 17 tokens, 128 wide.
PATCHES, BLOCK, HEAD = 16 * 192 * 128, 17 * 12 * 128**2 + 2 * 17**2 * 128, 128 * 100


def test_the_count_of_operations_is_the_one_worked_by_hand(tmp_path):
    prepared = prepare(SMALL | generate(tmp_path, 2, train=90, test=10))
    counted = count_operations(prepared.plan.job, prepared.data["c0000"], shortcuts=False)
    forward = 2 * (PATCHES + 4 * BLOCK + HEAD)
    assert counted.evaluate == forward
    assert counted.train == 2 * (3 * forward - 2 * PATCHES)  # two epochs; images need no gradient


@pytest.mark.parametrize(
    ("device", "last_block"),
    [("cuda", (10 + 2 * 17) * 128**2 + 2 * 17 * 128), ("cpu", 12 * 128**2 + 2 * 4 * 17 * 128)],
)
def test_the_count_follows_each_devices_way_through_the_last_block(device, last_block, tmp_path):
    prepared = prepare(SMALL | generate(tmp_path, 2, train=90, test=10))
    job = prepared.plan.job
    job = job.model_copy(update={"settings": job.settings.model_copy(update={"device": device})})
    counted = count_operations(job, prepared.data["c0000"], shortcuts=True)
    assert counted.evaluate == 2 * (PATCHES + 3 * BLOCK + last_block + HEAD)
