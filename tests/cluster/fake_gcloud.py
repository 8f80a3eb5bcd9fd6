"""A fake `gcloud compute tpus`. A worker is a directory beside this file, in which its commands are executed.

`lives` in cloud.json lists, for each slice created, its sequence of states, one per poll. "A/B" is a queued resource
in state A whose node is in state B. The entry "job" waits until every worker's trainer has started. "FAILED 8" is a
request that failed for lack of capacity. A sequence that begins with "no capacity" fails `create` itself.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

# The general-availability flags of Google Cloud CLI 528. Those with = take a value.
GLOBAL = "project= zone= format= account= verbosity= quiet"
CREATE = (
    "accelerator-type= async data-disk= description= internal-ips labels= metadata= metadata-from-file= network= "
    "range= reserved scopes= service-account= shielded-secure-boot spot subnetwork= tags= topology= type="
)
SSH = "dry-run force-key-file-overwrite internal-ip plain ssh-key-file= strict-host-key-checking= worker="
COMMANDS = {  # The positional argument count, the required flags, and the optional flags.
    "tpu-vm create": (1, "version=", f"{CREATE} preemptible queue-count="),
    "tpu-vm delete": (1, "quiet", "async"),
    "tpu-vm list": (0, "", "filter= limit= page-size= sort-by= uri"),
    "tpu-vm scp": (2, "", f"{SSH} compress recurse scp-flag="),
    "tpu-vm ssh": (1, "command=", f"{SSH} output-directory= ssh-flag="),
    "tpu-vm start": (1, "", "async"),
    "queued-resources create": (1, "runtime-version= node-id=", f"{CREATE} guaranteed valid-until-duration="),
    "queued-resources delete": (1, "quiet", "async force"),
    "queued-resources list": (0, "", "filter= limit= page-size= sort-by= uri"),
}
HERE = Path(__file__).parent
NO_CAPACITY = {"code": 8, "message": "There is no more capacity in the zone"}


def parse(arguments):
    command = " ".join(arguments[2:4])
    if arguments[:2] != ["compute", "tpus"] or command not in COMMANDS:
        sys.exit(f"ERROR: Invalid choice: {command}")
    positional_count, required, optional = COMMANDS[command]
    flags = {
        "".join(token[2:].partition("=")[:2]): token.partition("=")[2]
        for token in arguments[4:]
        if token.startswith("--")
    }
    names = [argument for argument in arguments[4:] if not argument.startswith("--")]
    if unknown := flags.keys() - {*GLOBAL.split(), *required.split(), *optional.split()}:
        sys.exit(f"ERROR: unrecognized arguments: {unknown}")
    if len(names) != positional_count or not {"zone=", *required.split()} <= flags.keys():
        sys.exit(f"ERROR: {command} lacks an argument")
    return command, names, flags


def homes(cloud):
    return [HERE / "workers" / str(worker) for worker in range(cloud["workers"])]


def power_off(here, wipe):
    for path in here.glob("workers/*/.bertjax/*/pid"):
        if not path.with_name("exit_code").exists():
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                pid = int(path.read_text())
                parent = int(Path(f"/proc/{pid}/stat").read_text().split()[3])
                os.kill(parent, signal.SIGKILL)
                os.killpg(pid, signal.SIGKILL)
        path.unlink()
    if wipe:
        shutil.rmtree(here / "workers", ignore_errors=True)


def advance(cloud):
    states = cloud["life"]
    if states and states[0] == "job":
        if not all((home_directory / "begun").exists() for home_directory in homes(cloud)):
            return
        states.pop(0)
    if states:
        cloud["state"] = states.pop(0)
        if not cloud["state"].endswith("READY"):
            power_off(HERE, wipe=cloud["state"] not in ("RESTARTING", "REPAIRING"))
        if cloud["state"] == "ABSENT":
            cloud["slice"] = None


def listing(cloud, group):
    unrelated_node = {"name": "projects/p/locations/z/nodes/other-bert", "state": "READY"}
    if not (created_slice := cloud["slice"]):
        return [unrelated_node]
    request, _, node = cloud["state"].partition("/") if created_slice["queued"] else ("", "", cloud["state"])
    node_spec = {"acceleratorType": created_slice["type"], "labels": created_slice["labels"]}
    name = f"projects/p/locations/z/{group}/{created_slice['name']}"
    if group == "tpu-vm" and node:
        return [unrelated_node, node_spec | {"name": name, "state": node, "networkEndpoints": [{}] * cloud["workers"]}]
    if group == "queued-resources" and request:
        state, _, initiator = request.partition(" by ")
        state, _, error_code = state.partition(" ")
        error = NO_CAPACITY if error_code else {"message": "No quota."}
        request_state = {"state": state, "stateInitiator": initiator, "failedData": {"error": error}}
        return [{"name": name, "state": request_state, "tpu": {"nodeSpec": [{"node": node_spec}]}}]
    return []


def on_workers(cloud, command, names, flags):
    if not cloud["state"].endswith("READY"):
        sys.exit(f"ERROR: This TPU has state {cloud['state']}, so it cannot be currently SSH'd into.")
    status = 0
    for home_directory in homes(cloud)[: None if flags.get("worker=") == "all" else 1]:
        home_directory.mkdir(parents=True, exist_ok=True)
        if command == "tpu-vm scp":
            shutil.copy(names[0], home_directory / names[1].partition(":")[2])
            continue
        assert Path(flags["output-directory="]).is_dir()
        with open(f"None/{home_directory.name}.log", "w") as output:  # gcloud 528 ignores the value of the flag.
            print("Warning: Permanently added a host key.", file=output, flush=True)
            environment = {"HOME": str(home_directory), "PATH": os.environ["PATH"]}
            # After a broken connection, gcloud runs the whole command again.
            for _ in range(1 + ("status" not in flags["command="] and cloud.get("twice", 0))):
                shell = ["bash", "-c", flags["command="]]
                status |= subprocess.run(
                    shell, cwd=home_directory, env=environment, stdout=output, stderr=output
                ).returncode
    sys.exit(status)


def act(cloud, command, names, flags):
    group, verb = command.split()
    created_slice = cloud["slice"]
    if (failures := cloud["failures"].get(command)) and failures.pop(0):
        sys.exit("ERROR: The service is currently unavailable.")
    if verb == "list":
        if created_slice and group == "queued-resources":
            advance(cloud)
        print(json.dumps(listing(cloud, group)))
    elif verb == "create":
        if created_slice:
            sys.exit("ERROR: ALREADY_EXISTS")
        labels = dict([flags["labels="].split("=")])
        cloud["slice"] = {"name": names[0], "type": flags["accelerator-type="], "labels": labels}
        cloud["slice"]["queued"], cloud["life"] = group == "queued-resources", cloud["lives"].pop(0)
        if cloud["life"][0] == "no capacity":
            del cloud["life"][0]
            sys.exit(f"ERROR: {json.dumps(NO_CAPACITY)}")
    elif not created_slice or created_slice["name"] != names[-1].partition(":")[0]:
        sys.exit("ERROR: NOT_FOUND")
    elif verb == "delete":
        if created_slice["queued"] != (group == "queued-resources") or ("/" in cloud["state"] and "force" not in flags):
            sys.exit("ERROR: FAILED_PRECONDITION")
        power_off(HERE, wipe=True)
        cloud["slice"] = None
    elif verb == "start":
        cloud["life"] = ["STARTING", "READY"]
    else:
        on_workers(cloud, command, names, flags)


if __name__ == "__main__":
    cloud = json.loads((HERE / "cloud.json").read_text())
    cloud["calls"].append(sys.argv[1:])
    try:
        act(cloud, *parse(sys.argv[1:]))
    finally:
        (HERE / "cloud.json").write_text(json.dumps(cloud))
