"""Layouts of GPUs that the two nodes of tests/cluster/test_slurm.py cannot have."""

import pytest

from viceroy.job._slurm_commands import Slurm, gpu_options


def details(job, nodes, by_node=None):
    lines = [f"JobId={job} JobName=x", "   NumNodes=2 NumCPUs=4"]
    lines += [f"     Nodes=n{n} CPU_IDs=0-1 Mem=1000 GRES={gres}" for n, gres in enumerate(nodes)]
    return "\n".join(lines + [f"   TresPerNode={by_node}"] * bool(by_node)) + "\n\n"


@pytest.mark.parametrize(
    ("nodes", "by_node", "wanted"),
    [
        (["gpu:10(IDX:0-9)", "gpu:h100:2(IDX:0,2)"], None, "gpu:2"),
        (["nic:1(IDX:0),gpu:8(IDX:0-7)"], "gres/nic:1", "gpu:8,nic:1"),
        (["gpu:8(IDX:0-7)"], "gres:gpu:4", None),
        (["gpu:8(IDX:0-7)"], "gres/gpu=4", None),
        (["gpu:8(IDX:0-7)"], "gres/shard:1", None),
        (["gpu:8(IDX:0-7)", ""], None, None),
        (["gpu:a100:1(IDX:0),gpu:v100:1(IDX:1)"], None, None),
        ([], None, None),
    ],
)
def test_a_step_asks_for_the_gpus_that_every_node_has(nodes, by_node, wanted):
    array = details(71, ["gpu:1(IDX:0)"]) + details(7, nodes, by_node)
    assert gpu_options(array, "7") == [f"--gres={wanted}"] * bool(wanted)


@pytest.mark.parametrize("script", [None, "#!/bin/sh\necho 'Access denied' >&2; exit 1"])
def test_agents_start_where_scontrol_is_withheld(script, tmp_path, monkeypatch):
    if script:
        (tmp_path / "scontrol").write_text(script)
        (tmp_path / "scontrol").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Slurm().gpu_options("7") == []
