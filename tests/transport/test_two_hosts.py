"""Two hosts that are network namespaces, joined by a link of their own."""

import contextlib
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from processes import ON_CPUS, python, succeeded

ROOT = Path(__file__).parents[2]
BENCHMARK = ROOT / "benchmarks/two_hosts.py"
TIMEOUT = 15


@pytest.fixture(autouse=True)
def may_make_hosts():
    probe = "tc -V && unshare --net --mount --uts ip link add type veth"
    if subprocess.run(probe, shell=True, capture_output=True, check=False).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")


@pytest.mark.slow
def test_the_link_carries_a_fraction_of_the_bytes():
    """The benchmark also compares the two transports' outputs and gradients."""
    report = json.loads(succeeded(python(BENCHMARK, "--steps=1", "--intermediate=16", "--rate=1gbit", **ON_CPUS)))
    assert report["ranks_per_node"] == 4
    assert report["TwoLevelAllToAll"]["bytes"] <= 0.4 * report["AllToAll"]["bytes"]


def processes_on(host):
    return [int(pid) for pid in subprocess.check_output(["ip", "netns", "pids", host]).split()]


def kill(host):
    for pid in processes_on(host):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def cut_off(host):
    subprocess.run(["ip", "-n", host, "link", "set", "link0", "down"], check=True)


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def losses(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+)/\d+  loss (\S+)", text)}


def train_on_hosts(options, log, fault=None):
    """The losses by step. The second host has the `fault` after a few of them."""
    network = runpy.run_path(BENCHMARK)
    variables = dict(EP_MOE_ENV=sys.prefix, NODES="2", RANKS="2", HEAD="10.0.0.1", GLOO_SOCKET_IFNAME="link0")
    with network["hosts"]("20mbit") as hosts, contextlib.ExitStack() as stack:
        output, nodes = stack.enter_context(log.open("w")), []
        for host, address in zip(hosts, network["ADDRESSES"], strict=True):
            rename = f'hostname {address}; exec "$@"'
            named = ["ip", "netns", "exec", host, "unshare", "--uts", "sh", "-c", rename, "sh"]
            command = [*named, ROOT / "launch/nodes.sh", *options, f"--timeout={TIMEOUT}"]
            node = subprocess.Popen(command, env=os.environ | ON_CPUS | variables, stdout=output, stderr=output)
            nodes.append(stack.enter_context(node))
            stack.callback(kill, host)
        if fault is None:
            assert [node.wait(200) for node in nodes] == [0, 0], log.read_text()
        else:
            wait_for(lambda: len(losses(log.read_text())) >= 3, 200)
            fault(hosts[1])
            # A launcher that has lost the other may outlast its ranks.
            launchers = {node.pid for node in nodes}
            wait_for(lambda: all(set(processes_on(host)) <= launchers for host in hosts), 2 * TIMEOUT)
            assert nodes[0].wait(100) != 0
            assert "ep-moe train: " in log.read_text()
    return losses(log.read_text())


@pytest.mark.slow
def test_training_resumes_after_a_cut_link_and_a_lost_host(tmp_path):
    options = ["train", "tiny", f"--text={ROOT}/README.md", "--steps=16", "--batch=8", "--length=32", "--log-every=1"]
    want = losses(succeeded(python("-m", "ep_moe", *options, "--ranks=1", **ON_CPUS)))
    options += [f"--checkpoint={tmp_path}/saved", "--save-every=2"]
    cut = train_on_hosts(options, tmp_path / "cut.log", cut_off)
    lost = train_on_hosts([*options, "--resume"], tmp_path / "lost.log", kill)
    rest = train_on_hosts([*options, "--resume"], tmp_path / "rest.log")
    assert 1 < min(lost) < min(rest)
    assert cut | lost | rest == pytest.approx(want, rel=1e-4)
