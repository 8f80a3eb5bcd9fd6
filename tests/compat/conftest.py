import tarfile

import pytest
from compat import cases


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    """The files that the release wrote."""
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(cases.ARCHIVE_PATH) as archive:
        archive.extractall(directory, filter="data")
    return directory
