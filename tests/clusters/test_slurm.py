"""The manual's recipes on a real one-node SLURM, such as Debian's slurm-wlm."""

import os
import re
import subprocess
import sys

import job
import pytest
from support import ROOT, environment, wait_until

RECIPES = re.findall(
    r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/many-machines.md").read_text(), re.S
)
CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost CPUs=2
PartitionName=low Nodes=localhost Default=YES PriorityTier=1
PartitionName=high Nodes=localhost PriorityTier=2
"""
TRAIN = """
import os, job
job.train(".", int(os.environ["WORLD_SIZE"]), every=100, wait=job.until_a_signal)
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """A function that runs one of SLURM's commands."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")
    env = environment(
        SLURM_CONF=str(folder / "slurm.conf"),
        PATH=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}:/usr/sbin",
        PYTHONPATH=f"{ROOT / 'tests'}:{ROOT / 'tests/clusters'}",
        GLOO_SOCKET_IFNAME="lo",
    )
    daemons = [subprocess.Popen([name, "-D"], env=env) for name in ("slurmctld", "slurmd")]

    def command(text, cwd=None):
        done = subprocess.run(text.split(), env=env, cwd=cwd, capture_output=True, text=True)
        return done.stdout

    try:
        wait_until(lambda: "idle" in command("sinfo -h"))
        yield command
    finally:
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("recipe", "tasks", "cores"), [(0, 2, 1), (1, 1, 2)], ids=["srun", "torchrun"]
)
def test_a_preempted_job_saves_and_its_requeue_resumes(slurm, recipe, tasks, cores, tmp_path):
    # A machine with more cores would otherwise get a rank for each.
    (tmp_path / "job.sh").write_text(RECIPES[recipe].replace("node=auto", "node=2"))
    (tmp_path / "train.py").write_text(TRAIN)
    size = f"--nodes=1 --ntasks-per-node={tasks} --cpus-per-task={cores}"
    number = slurm(f"sbatch --parsable {size} job.sh", tmp_path).strip()
    wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)
    (tmp_path / "go").touch()
    slurm("srun --partition=high --ntasks=2 true")
    assert (tmp_path / "saved/step-00000003").exists()  # The signal came in its hook.
    assert "Restarts=1" in slurm(f"scontrol show job {number}")
    wait_until(lambda: "JobState=COMPLETED" in slurm(f"scontrol show job {number}"), 240)
    job.assert_done(tmp_path, [1, 2, 3, 4, 5])
