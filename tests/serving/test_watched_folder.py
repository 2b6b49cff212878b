from servers import Versions

from heterps.serving.arrivals import Arrivals


def test_the_watched_folder_may_be_given_for_the_checkpoints_in_it(tmp_path):
    first, refused = Versions(tmp_path).save("first"), []
    arrivals = Arrivals(tmp_path, [tmp_path], lambda path, _: refused.append(path))
    arrivals.scan()
    assert ([its.path for its in arrivals.usable()], refused) == ([first], [])
    Arrivals(tmp_path, [tmp_path / "gone"], lambda path, _: refused.append(path))
    assert refused == [tmp_path / "gone"]
