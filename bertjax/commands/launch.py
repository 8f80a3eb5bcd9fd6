"""`bertjax.launch`: runs a command on multiple devices, and restarts it after a preemption or a failure."""

import contextlib
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from bertjax.cluster import gke as xpk
from bertjax.cluster.bundle import JobBundle
from bertjax.cluster.command import (
    GRACE_SECONDS,
    expand_command,
    parse_env_variable,
    require_shared_directories,
    validate_job_name,
)
from bertjax.cluster.gcloud import TpuSlice
from bertjax.cluster.local import LocalJob
from bertjax.cluster.slurm import SlurmJob
from bertjax.cluster.tpu import TpuSupervisor
from bertjax.commands.arguments import Paths, to_path_list
from bertjax.commands.validation import Target, validate_command
from bertjax.core.config import format_suggestion, require
from bertjax.core.errors import ConfigError
from bertjax.training.accelerators import parse_hardware


def launch(place: Literal["tpu", "gke", "slurm", "local"], command: Sequence[str], **options: Any) -> dict[str, Any]:
    """Run `command`, such as ["pretrain", "--store", ...], with the options of the function named `place`."""
    launchers: dict[str, Callable[..., dict[str, Any]]] = {"tpu": tpu, "gke": gke, "slurm": slurm, "local": local}
    require(place in launchers, f"There is no launcher {place}. {format_suggestion(place, launchers)}")
    return launchers[place](command, **options)


def tpu(
    command: Sequence[str],
    *,
    name: str,
    zone: str,
    accelerator_type: str,
    project: str | None = None,
    queued: bool = False,
    spot: bool = False,
    keep: bool = False,
    restarts: int = 20,
    env: Sequence[str] = (),
    upload: Paths = (),
    setup: Sequence[str] = (),
    shared_disk: bool = False,
    python: str | None = None,
    runtime: str | None = None,
    internal_ip: bool = False,
    create_flag: Sequence[str] = (),
    dry_run: bool = False,
) -> dict[str, Any]:
    """Run a command on a Cloud TPU slice, and restart it after preemptions.

    Args:
        command: The command to run, last and after --, as in: -- pretrain --store gs://b/store --workdir gs://b/run
        name: The slice name. A slice that does not exist is created, and deleted when the job ends.
        zone: The zone, such as us-west4-a.
        accelerator_type: The TPU type, such as v5litepod-16 or v4-32.
        project: The Google Cloud project. By default, the one configured in gcloud.
        queued: Request the slice as a queued resource, which waits for capacity.
        spot: Use Spot VMs, which are cheaper and preemptible.
        keep: Do not delete the slice at the end.
        restarts: The maximum number of restarts after a preemption, a stall or a crash.
        env: An environment variable for the workers: NAME=value, or NAME to forward its local value. Values are never
            printed.
        upload: A relative path that the command reads, such as a recipe's file, to copy to the workers.
        setup: A shell command to run on each worker before installation, such as one that mounts a disk.
        shared_disk: Allow directories that are not gs:// paths, because all workers mount the same disk.
        python: A Python interpreter on the workers that has the dependencies. By default they are installed.
        runtime: The TPU software version. By default, the standard version for the TPU type.
        internal_ip: Connect to the workers by their internal IP addresses.
        create_flag: An extra flag for gcloud's create command, as in --create_flag=--reserved.
        dry_run: Print the commands without running them.
    """
    arguments = expand_command(command)
    validate_job_name(name)
    _require_at_least(0, restarts=restarts)
    require_shared_directories(arguments, mounted=shared_disk, flag="--shared_disk")
    environment = {}
    for variable, value in map(parse_env_variable, _to_list(env)):
        require(value is not None or variable in os.environ, f"--env {variable} is not set here. Export it first.")
        environment[variable] = os.environ[variable] if value is None else value
    uploads = [Path(path) for path in to_path_list(upload)]
    bundle = JobBundle(arguments=arguments, env=environment, uploads=uploads, setup=_to_list(setup), python=python)
    tpu_slice = TpuSlice(
        name=name,
        zone=zone,
        project=project,
        accelerator_type=accelerator_type.lower().replace("v5e-", "v5litepod-"),
        runtime=runtime,
        queued=queued,
        spot=spot,
        internal_ip=internal_ip,
        create_flags=_to_list(create_flag),
    )
    validate_command(arguments, Target(_count_tpu_devices(tpu_slice.accelerator_type), is_remote=True, uploads=uploads))
    supervisor = TpuSupervisor(tpu_slice, bundle, restarts, keep)
    return {"text": supervisor.render_script()} if dry_run else supervisor.run_with_restarts()


def gke(
    command: Sequence[str],
    *,
    name: str,
    cluster: str,
    accelerator_type: str,
    image: str,
    zone: str | None = None,
    project: str | None = None,
    restarts: int = 20,
    env: Sequence[str] = (),
    storage: Sequence[str] = (),
    xpk_flag: Sequence[str] = (),
    dry_run: bool = False,
) -> dict[str, Any]:
    """Submit a command to a GKE cluster of TPUs, with xpk.

    Args:
        command: The command to run, last and after --, as in: -- pretrain --store gs://b/store --workdir gs://b/run
        name: The workload name.
        cluster: A cluster created by xpk.
        accelerator_type: The type of its slices, such as v5litepod-16 or tpu7x-16.
        image: A container image that contains bertjax; launch/Dockerfile builds one.
        zone: The cluster's zone. By default, the one configured in gcloud.
        project: The Google Cloud project. By default, the one configured in gcloud.
        restarts: The maximum number of restarts after a preemption, a stall or a crash.
        env: An environment variable for the workers, as NAME=value. Do not use it for secrets.
        storage: An xpk storage volume to mount. With one, directories need not be gs:// paths.
        xpk_flag: An extra flag for xpk, as in --xpk_flag=--priority=high.
        dry_run: Print the command without running it.
    """
    arguments = expand_command(command)
    validate_job_name(name)
    _require_at_least(0, restarts=restarts)
    require_shared_directories(arguments, mounted=bool(storage), flag="--storage")
    options = {"workload": name, "cluster": cluster, "tpu-type": accelerator_type, "docker-image": image}
    workload = xpk.make_workload_arguments(
        arguments,
        _to_list(env),
        options | {"zone": zone, "project": project, "max-restarts": restarts},
        [*(f"--storage={volume}" for volume in _to_list(storage)), *_to_list(xpk_flag)],
    )
    validate_command(arguments, Target(_count_tpu_devices(accelerator_type), is_remote=True))
    if dry_run:
        return {"text": shlex.join(["xpk", *workload])}
    xpk.submit_workload(workload)
    return {"workload": name, "cluster": cluster}


def slurm(
    command: Sequence[str],
    *,
    name: str = "bertjax",
    nodes: int = 1,
    gpus: int = 8,
    processes: int = 1,
    cpus: int = 8,
    time: str = "24:00:00",
    partition: str | None = None,
    grace: int = GRACE_SECONDS,
    restarts: int = 20,
    setup: Sequence[str] = (),
    sbatch_flag: Sequence[str] = (),
    dry_run: bool = False,
) -> dict[str, Any]:
    """Write and submit a Slurm script that checkpoints and requeues the job at its time limit.

    Args:
        command: The command to run, last and after --, as in: -- pretrain --store store --workdir run
        name: The job name. The script NAME.sbatch and the log are written to the current directory.
        nodes: The number of nodes.
        gpus: GPUs per node, with one process per GPU.
        processes: Processes per node, with --gpus 0.
        cpus: CPU cores per process.
        time: The time limit of one allocation, as HH:MM:SS or DAYS-HH:MM:SS.
        partition: The Slurm partition.
        grace: Seconds before the time limit at which the job is signaled to save a checkpoint.
        restarts: The maximum number of times that the job is requeued.
        setup: A shell command to run first, such as "module load cuda".
        sbatch_flag: An extra option for sbatch, as in --sbatch_flag=--account=lab.
        dry_run: Print the script without writing or submitting it.
    """
    validate_job_name(name)
    _require_at_least(1, nodes=nodes, processes=processes, cpus=cpus, grace=grace)
    _require_at_least(0, gpus=gpus, restarts=restarts)
    require(not gpus or processes in (1, gpus), "Each GPU gets one process. --processes requires --gpus 0.")
    job = SlurmJob(
        arguments=expand_command(command),
        name=name,
        nodes=nodes,
        gpus=gpus,
        processes=gpus or processes,
        cpus=cpus,
        time_limit=time,
        grace_seconds=grace,
        max_restarts=restarts,
        sbatch_flags=([f"--partition={partition}"] if partition else []) + _to_list(sbatch_flag),
        setup=_to_list(setup),
    )
    validate_command(job.arguments, Target(nodes * job.processes))
    return {"text": job.render_script().rstrip()} if dry_run else job.submit_script()


def local(
    command: Sequence[str],
    *,
    processes: int = 1,
    cpu_devices: int | None = None,
    restarts: int = 3,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Run a command as several processes on this machine.

    Args:
        command: The command to run, last and after --, as in: -- pretrain --store store --workdir run
        processes: The number of processes. A single process uses all GPUs; multiple processes use one GPU each.
        cpu_devices: Use this many CPU devices per process, and no GPUs.
        restarts: The maximum number of restarts after a stall or a crash.
        dry_run: Print the commands without running them.
    """
    _require_at_least(1, processes=processes, cpu_devices=cpu_devices)
    _require_at_least(0, restarts=restarts)
    job = LocalJob(expand_command(command), processes, cpu_devices, restarts)
    validate_command(job.arguments, Target(processes * (cpu_devices or 1)))
    return {"text": job.render_script()} if dry_run else job.run_with_restarts()


def _count_tpu_devices(accelerator_type: str) -> int:
    """Return the slice's device count, or 1 for an unknown `accelerator_type`."""
    with contextlib.suppress(ConfigError):
        return parse_hardware(accelerator_type)[1]
    return 1


def _to_list(values: Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _require_at_least(minimum: int, **counts: int | None) -> None:
    for flag, count in counts.items():
        require(count is None or count >= minimum, f"--{flag} {count} must be {minimum} or more.")
