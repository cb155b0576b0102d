from fl_sim.reports.table_formats import byte_size


def test_sizes_are_decimal():
    shown = [byte_size(count) for count in (0, 1, 999, 1500, 2.5e6, 3e9)]
    assert shown == ["0 B", "1 B", "999 B", "1.5 kB", "2.5 MB", "3.0 GB"]
