"""A run inside real Ray Train."""

import os
import signal
import threading

import job
import pytest
from support import ROOT, wait_until


@pytest.mark.timeout(400)
def test_a_killed_worker_costs_only_the_steps_since_the_last_save(
    tmp_path, short_folder, monkeypatch
):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests'}:{ROOT / 'tests/clusters'}")
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    def work():
        world_size = ray.train.get_context().get_world_size()
        job.train(tmp_path, world_size, every=2, wait=job.until_killed)

    def kill_a_worker():
        signs = [tmp_path / f"waiting-{rank}" for rank in range(2)]
        wait_until(lambda: all(sign.exists() and sign.read_text() for sign in signs), 200)
        (tmp_path / "go").touch()
        os.kill(int(signs[1].read_text()), signal.SIGKILL)

    options = {"num_cpus": 3, "include_dashboard": False, "_node_ip_address": "10.77.0.1"}
    with ray.init("local", _temp_dir=str(short_folder), object_store_memory=100 << 20, **options):
        threading.Thread(target=kill_a_worker, daemon=True).start()
        config = RunConfig(storage_path=str(tmp_path), failure_config=FailureConfig(max_failures=1))
        TorchTrainer(work, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit()
    job.assert_done(tmp_path, [1, 2, 3, 3, 4, 5])
