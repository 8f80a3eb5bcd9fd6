"""A fake `python -m bertjax`, which records its arguments and environment and exits as scripted."""

import time

import pytest
from tqdm.auto import tqdm

TRAINER = r"""#!/bin/bash
cd "$(dirname "$0")"
me=${BERTJAX_PROCESS_ID:-${HOME##*/}}
[[ $me =~ ^[0-9]+$ ]] || me=0
turn=0
while [[ -e $me.$turn.env ]]; do ((turn++)); done
save() { sleep 0.2; touch $me.$turn.saved; echo "saved"; exit 143; }
trap save TERM
printf '%s\0' "$@" > $me.$turn.arguments
env -0 > $me.$turn.env
echo "turn $turn of process $me" >&2
[[ $HOME == */workers/* ]] && touch ~/begun
ends=($(sed -n "$((turn + 1))p" plan))
for ((waited = 0; waited < 1800; waited++)); do
    # Like real processes, none ends before all have joined.
    if [[ -e finish || (${ends[me]} != run && -e 0.$turn.env && -e $((${#ends[@]} - 1)).$turn.env) ]]; then
        [[ ${ends[me]} == kill ]] && kill -KILL $$
        echo "{\"process\": $me}"
        exit "${ends[me]/run/0}"
    fi
    sleep 0.1
done
exit 1
"""


class Trainer:
    # Arguments with shell, YAML and Kubernetes metacharacters.
    awkward = (
        *('--text=a b\'s "c"', "--text", "$(touch ran) `touch ran`; $HOME $$ #"),
        *("--text", "two\nlines \\ {é} %j", "--text", "", "--workdir=gs://b/run"),
    )

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "python"
        folder.mkdir()
        self.path.write_text(TRAINER)
        self.path.chmod(0o755)

    def plan(self, *turns):
        """For each attempt, how each process exits: an exit code, "kill", or "run" until it is signaled."""
        (self.folder / "plan").write_text("\n".join(turns) + "\n")

    def turns(self, process=0):
        return len(list(self.folder.glob(f"{process}.*.env")))

    def arguments(self, process=0, turn=0):
        return (self.folder / f"{process}.{turn}.arguments").read_text().split("\0")[:-1]

    def env(self, process=0, turn=0):
        lines = (self.folder / f"{process}.{turn}.env").read_text().split("\0")[:-1]
        return dict(line.split("=", 1) for line in lines)

    def saved(self, process=0, turn=0):
        return (self.folder / f"{process}.{turn}.saved").exists()

    def wait_for(self, *processes):
        deadline = time.monotonic() + 120
        while not all(map(self.turns, processes)):
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.fixture
def trainer(tmp_path):
    tqdm.get_lock()  # Creating it can start a process with sys.executable, which tests replace with the trainer.
    trainer = Trainer(tmp_path / "trainer")
    yield trainer
    (trainer.folder / "finish").touch()
