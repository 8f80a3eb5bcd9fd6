import signal
import subprocess
import sys

from bertjax.core.files import find_moved_path, remove_partial_files, write_atomically

WRITER = """
import sys
from pathlib import Path
from bertjax.core.files import open_atomically
with open_atomically(Path(sys.argv[1])) as file:
    file.write(b"from the subprocess")
    print(flush=True)
    sys.stdin.read()
"""


def start_writer(path):
    process = subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def test_rewrite_removes_the_partial_files_of_killed_writers_only(tmp_path):
    target = tmp_path / "out[1].csv"
    with start_writer(target) as killed, start_writer(target) as live:
        killed.kill()
        assert killed.wait() == -signal.SIGKILL
        (tmp_path / ".out[1].csv.notes.partial").touch()
        write_atomically(target, "from the test")
        expected = {target.name, f".{target.name}.{live.pid}.partial", ".out[1].csv.notes.partial"}
        assert {path.name for path in tmp_path.iterdir()} == expected
    assert (live.returncode, target.read_text()) == (0, "from the subprocess")


def test_lock_protects_a_writer_whose_process_id_is_not_on_this_host(tmp_path):
    with start_writer(tmp_path / "out") as writer:
        partial = next(tmp_path.iterdir()).rename(tmp_path / ".out.99999999.partial")
        remove_partial_files(tmp_path)
        assert partial.exists()
        writer.kill()
    remove_partial_files(tmp_path)
    assert not partial.exists()


def test_moved_path_is_found_by_its_longest_suffix(tmp_path):
    project = tmp_path.resolve() / "new"
    for name in ("data/wiki", "runs/wiki", "runs/a"):
        (project / name).mkdir(parents=True)
    assert find_moved_path("/absent/old/data/wiki", project / "runs/a") == str(project / "data/wiki")
    for unchanged in ("/absent/old/data/absent-too", "gs://bucket/data/wiki", "store", str(project / "runs/wiki")):
        assert find_moved_path(unchanged, project / "runs/a") == unchanged
