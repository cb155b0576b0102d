from samples import prepare


def test_no_path_of_the_server_goes_to_a_site(tiny_a2xp, tmp_path):
    job = prepare(tiny_a2xp | {"server_data": tiny_a2xp["data"], "cache_dir": tmp_path}).plan.job
    assert "/" not in job.portable().model_dump_json()
