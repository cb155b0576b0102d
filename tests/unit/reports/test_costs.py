from samples import prepare

from fl_sim.reports.costs import count_flops


def test_flops_are_those_worked_by_hand(tiny):
    tokens, width = 5, 16
    block = 2 * tokens * (12 * width**2 + 2 * tokens * width)
    patches, head = 2 * 4 * 48 * width, 2 * width * 3
    fedavg, apfl, fedperfix = (
        count_flops(prepare(tiny | {"method": m}).plan) for m in ("fedavg", "apfl", "fedperfix")
    )
    assert fedavg.inference == apfl.inference == 2 * block + patches + head
    assert fedavg.training == 3 * fedavg.inference - patches  # the image needs no gradient
    assert apfl.training == 2 * fedavg.training
    assert fedperfix.inference - fedavg.inference == 2 * 2 * tokens * 256 * 3 * width
