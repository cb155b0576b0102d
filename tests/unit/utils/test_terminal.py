from fl_sim.utils.terminal import aligned


def test_a_table_keeps_its_text_and_its_columns():
    rows = [["client", "n"], ["[b]:smile:\x1b", 1000], ["x" * 300, ""]]
    assert aligned(rows).split("\n") == [
        f"{'client':300}     n",
        "[b]:smile:\\x1b".ljust(300) + "  1000",
        "x" * 300,
    ]
