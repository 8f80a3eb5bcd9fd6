from bertjax.core.temporary import create_temporary_directory


def test_only_abandoned_directories_are_removed(tmp_path):
    abandoned, unrelated = tmp_path / f"job-{'0' * 32}", tmp_path / "job-results"
    for path in (abandoned, unrelated):
        path.mkdir()
        (path / "file").touch()
    with create_temporary_directory("job-", tmp_path) as first, create_temporary_directory("job-", tmp_path) as second:
        assert {path for path in tmp_path.iterdir() if path.is_dir()} == {first, second, unrelated}
    assert list(tmp_path.iterdir()) == [unrelated]
