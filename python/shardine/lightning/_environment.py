"""Tells Lightning the job that a launcher made this process part of, and connects its ranks."""

import atexit
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LSFEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.utilities.distributed import _destroy_dist_connection

from shardine import _C
from shardine._job import start_process_group


class JobEnvironment(ClusterEnvironment):
    """A job of torchrun, srun, Open MPI or a PMI launcher, as the C++ library reads it."""

    def __init__(self, job: _C.Job) -> None:
        super().__init__()
        self.job = job

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return self.job.host

    @property
    def main_port(self) -> int:
        return self.job.port

    @staticmethod
    def detect() -> bool:
        return _C.job_from_environment() is not None

    def world_size(self) -> int:
        return self.job.size

    def set_world_size(self, size: int) -> None:
        """The launcher has decided."""

    def global_rank(self) -> int:
        return self.job.rank

    def set_global_rank(self, rank: int) -> None:
        """The launcher has decided."""

    def local_rank(self) -> int:
        return self.job.local_rank

    def node_rank(self) -> int:
        told = os.environ.get("GROUP_RANK", "")
        return int(told) if told.isdecimal() else self.job.rank // self.job.local_size

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """`_fit_to_job` has checked them."""


class SlurmJobEnvironment(JobEnvironment, SLURMEnvironment):
    """The Trainer requeues a job only if its environment is a `SLURMEnvironment`."""

    @staticmethod
    def _validate_srun_variables() -> None:
        """The job is known without `--ntasks-per-node`."""


def _fit_to_job(connector: Any, job: _C.Job) -> None:
    """With `devices` and `num_nodes` left at 1, they become the job's."""
    devices, nodes = len(connector._parallel_devices), connector._num_nodes_flag
    hosts = math.ceil(job.size / job.local_size)
    if devices * nodes == job.size and job.local_size in (devices, job.size):
        if job.local_size == job.size:  # a PMI launcher need not tell where the ranks are
            job.local_rank, job.local_size = job.local_rank % devices, devices
    elif devices not in (1, job.local_size) or nodes not in (1, hosts):
        raise ValueError(
            f"[shardine.lightning] devices={devices} and num_nodes={nodes} do not fit this job of "
            f"{job.size} tasks, {job.local_size} on this host. Pass devices={job.local_size} and "
            f"num_nodes={hosts}, or start one task for each device."
        )
    else:
        connector._num_nodes_flag = hosts
        if devices == 1:  # the CPU, or the one accelerator that the launcher shows to each task
            connector._parallel_devices *= job.local_size


def _environment_for(connector: Any) -> ClusterEnvironment | None:
    """None leaves the choice to Lightning."""
    is_elastic = TorchElasticEnvironment.detect()
    nodes = connector._num_nodes_flag
    # Lightning's own launcher starts a host's ranks, in a task or under one that it has started.
    has_node_rank = "NODE_RANK" in os.environ and (nodes > 1 or "LOCAL_RANK" in os.environ)
    try:
        job = _C.job_from_environment()
    except RuntimeError:
        if (has_node_rank and nodes > 1) or LSFEnvironment.detect() or MPIEnvironment.detect():
            return None
        raise
    if job is None or job.size == 1:
        return None
    if has_node_rank and not is_elastic and len(connector._parallel_devices) * nodes >= job.size:
        return None
    _fit_to_job(connector, job)
    is_slurm = SLURMEnvironment.detect() and not is_elastic
    return SlurmJobEnvironment(job) if is_slurm else JobEnvironment(job)


def find_jobs_for(strategy_class: type, connector_class: Any, registry: Any) -> None:
    """Lightning picks an environment before it makes the strategy, and has no way to add one."""
    original: Callable[[Any], ClusterEnvironment]
    original = connector_class._choose_and_init_cluster_environment

    @functools.wraps(original)
    def choose(connector: Any) -> ClusterEnvironment:
        strategy = connector._strategy_flag
        cls = registry[strategy]["strategy"] if strategy in list(registry) else type(strategy)
        is_ours = isinstance(cls, type) and issubclass(cls, strategy_class)
        is_open = is_ours and connector._cluster_environment_flag is None
        return (is_open and _environment_for(connector)) or original(connector)

    connector_class._choose_and_init_cluster_environment = choose


def _job_of(strategy: Any) -> _C.Job:
    environment = strategy.cluster_environment
    if isinstance(environment, JobEnvironment):
        return environment.job
    job = _C.Job()
    job.rank, job.size = environment.global_rank(), environment.world_size()
    job.is_on_one_host = job.size <= strategy.num_processes and strategy.num_nodes == 1
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    job.serves_store = job.rank == 0 and not has_agent
    job.port = environment.main_port
    if has_agent or not job.is_on_one_host:
        job.host = environment.main_address
    return job


def connect_ranks(strategy: Any) -> None:
    """Collective: starts the process group as Lightning would, but one host's on loopback only."""
    if not dist.is_initialized():
        job, backend = _job_of(strategy), strategy._get_process_group_backend()
        device = None if strategy.root_device.type == "cpu" else strategy.root_device
        start_process_group(job, backend, strategy._timeout, device)
        if job.port:
            os.environ.setdefault("MASTER_ADDR", job.host)
            os.environ.setdefault("MASTER_PORT", str(job.port))
        if backend == "nccl":
            atexit.register(_destroy_dist_connection)
    if dist.get_world_size() != strategy.world_size:
        raise ValueError(
            f"[shardine.lightning] the process group has {dist.get_world_size()} ranks, and "
            f"Lightning counts {strategy.world_size}. Set devices and num_nodes to match it."
        )
