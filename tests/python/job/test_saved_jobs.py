"""`state` never costs a saved job its hosts. released/ has jobs that the first release saved."""

import shutil
import sys
from pathlib import Path

import pytest

from viceroy.job import JobError, LocalJob, ProcessJob, RayJob, SlurmJob, SSHJob, job_load
from viceroy.job.kubernetes import ImageSpec, KubeConfig, KubernetesJob

RELEASED = Path(__file__).parent / "released"


def ssh():
    job = SSHJob(python_exe="python3")
    job.add_mesh("a", ["gpu1", "gpu2"])
    return job


def kubernetes():
    pytest.importorskip("kubernetes")
    job = KubernetesJob("research", kubeconfig=KubeConfig("/home/me/.kube/config"))
    job.add_mesh("a", 2, image_spec=ImageSpec("my/image:1", {"nvidia.com/gpu": 8}))
    container = {"name": "w", "image": "i", "resources": None}
    job.add_mesh("b", 1, pod_template={"spec": {"containers": [container]}})
    return job


MAKERS = {
    "slurm": lambda: SlurmJob({"a": 4}, "python3", partition="gpu"),
    "ssh": ssh,
    "kubernetes": kubernetes,
    "ray": lambda: RayJob({"a": 2}, gpus_per_host=8),
    "process": lambda: ProcessJob({"a": 1}),
    "local": LocalJob,
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_released_job_loads_and_has_the_arguments_that_it_was_made_with(kind, monkeypatch):
    monkeypatch.setattr(sys, "executable", "python3")
    saved = job_load(RELEASED / f"{kind}.pkl")
    assert saved.active and not saved._differs_from(MAKERS[kind]())
    assert saved._differs_from(ProcessJob({"other": 1}))


@pytest.fixture
def queue(tmp_path, monkeypatch):
    """A Slurm whose job 4182 waits until it is cancelled. Gives the file that says so."""
    cancelled = tmp_path / "cancelled"
    scripts = {
        "squeue": f"test -e {cancelled} || echo '4182|4182|PENDING|4|Priority'",
        "scancel": f"echo $2 > {cancelled}",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    shutil.copy(RELEASED / "slurm.pkl", tmp_path / "job")
    return cancelled


@pytest.mark.parametrize(
    "other",
    [
        lambda: SlurmJob({"a": 5}, "python3", partition="gpu"),
        lambda: SlurmJob({"a": 4}, "python3", partition="gpu", time_limit="1:00"),
        LocalJob,
    ],
)
def test_other_arguments_do_not_cost_a_place_in_the_queue(queue, other):
    cache, job = queue.with_name("job"), other()
    with pytest.raises(JobError, match=rf"(?s)other arguments.*job_load\('{cache}'\).kill\(\)"):
        job.state(cache)
    assert not job.active and not queue.exists()
    assert cache.read_bytes() == (RELEASED / "slurm.pkl").read_bytes()


def test_a_job_that_was_released_is_replaced(queue):
    cache = queue.with_name("job")
    job_load(cache).kill()
    assert queue.read_text() == "4182\n"
    LocalJob().state(cache)
    LocalJob(["other"]).state(cache)  # The first holds nothing.
    assert job_load(cache).can_run(LocalJob(["other"]))


def test_a_job_that_is_changed_keeps_its_hosts(queue):
    job = job_load(queue.with_name("job"))
    job.add_mesh("b", 1)
    with pytest.raises(JobError, match=r"was changed.*kill\(\)"):
        job.state(None)
    assert job.job_id == "4182" and not queue.exists()
