"""Reading a process's place from its environment. The cloud here is a mock on loopback."""

import http.server
import socket
import threading

import pytest

from fnpar import UsageError
from fnpar.cluster import timeouts
from fnpar.cluster.rendezvous import detect

MPI = {
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://10.0.0.1,10.1.0.1:34911",
    "PMIX_NAMESPACE": "1531576321",
}
SLURM = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "rack[2-3]-gpu[07,09-12],spare",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}
POD = {"KUBERNETES_SERVICE_HOST": "api.invalid", "JOB_COMPLETION_INDEX": "3"}
GKE_TPU = {"TPU_WORKER_HOSTNAMES": "w0.tpu,w1.tpu", "TPU_WORKER_ID": "1"}
SLICES = {
    "MEGASCALE_NUM_SLICES": "2",
    "MEGASCALE_SLICE_ID": "1",
    "MEGASCALE_COORDINATOR_ADDRESS": "head.tpu:8080",
}


@pytest.fixture
def offline(monkeypatch):
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("Used the network."))


@pytest.mark.parametrize(
    ("env", "host", "peer"),
    [
        (MPI, "10.0.0.1", None),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "127.0.0.1", None),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "FNPAR_COORDINATOR": "a:1"}, "a", None),
        (SLURM, "rack2-gpu07", "spare"),
        (SLURM | {"SLURM_STEP_NODELIST": "r[2-3]-gpu[07,09-12]"}, "r2-gpu07", "r3-gpu12"),
        (SLURM | {"SLURM_STEP_NUM_NODES": "1"}, "127.0.0.1", None),
        (SLURM | {"SLURM_STEP_NUM_NODES": "4", "SLURM_STEP_NODELIST": "a,b[1-3]"}, "a", "b3"),
        (SLURM | {"SLURM_PROCID": "0"} | MPI, "10.0.0.1", None),
        (POD | {"FNPAR_PROCESSES": "4", "FNPAR_COORDINATOR": "job-0.job:1"}, "job-0.job", None),
        (POD | GKE_TPU | SLICES, "head.tpu", "w1.tpu"),
        (GKE_TPU | {"TPU_PROCESS_ADDRESSES": "a:1,a:2,b:1,b:2", "TPU_WORKER_ID": "3"}, "a", "b"),
        ({"TPU_WORKER_HOSTNAMES": "[fd::1]:1,b,c,fd::4", "TPU_WORKER_ID": "3"}, "fd::1", "fd::4"),
        (
            SLURM
            | {"SLURM_PROCID": "0", "FNPAR_PROCESSES": "4", "FNPAR_RANK": "3"}
            | {"FNPAR_COORDINATOR": "[::1]:1"},
            "::1",
            None,
        ),
    ],
)
@pytest.mark.usefixtures("offline")
def test_each_starter_is_recognized(env, host, peer):
    place = detect(env)
    assert (place.coordinator.host, place.size, place.rank, place.peer) == (host, 4, 3, peer)


@pytest.mark.usefixtures("offline")
def test_a_file_of_tpu_processes_comes_first(tmp_path):
    path = tmp_path / "addresses"
    env = GKE_TPU | {"TPU_PROCESS_ADDRESSES": "x:1,y:1", "TPU_PROCESS_ADDRESSES_PATH": str(path)}
    with pytest.raises(UsageError, match="No such file"):
        detect(env)
    for text in ("a:8471,b:8471,c:8471\n", "\ufeffa:8471, b:8471,\r\nc:8471,\r\n"):
        path.write_text(text, "utf-8")
        assert (str(detect(env).coordinator), detect(env).size) == ("a:8482", 3)
    path.write_text("\n")
    with pytest.raises(UsageError, match="it is empty"):
        detect(env)


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # The batch script.
        SLURM | {"SLURM_STEP_NUM_TASKS": "1"},
        SLURM | {"FNPAR_PROCESSES": "1"},
        {"OMPI_COMM_WORLD_SIZE": "1"},
        {"KUBERNETES_SERVICE_HOST": "api.invalid"},
        {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"},
        {"TPU_ML_PLATFORM": "JAX", "TPU_SKIP_MDS_QUERY": "1"},
    ],
)
@pytest.mark.usefixtures("offline")
def test_a_lone_process_asks_nobody(env):
    assert detect(env) is None


def test_an_indexed_pod_that_would_train_alone_warns():
    with pytest.warns(UserWarning, match="FNPAR_PROCESSES"):
        assert detect(POD) is None


def test_two_steps_of_a_slurm_job_use_different_ports():
    assert detect(SLURM).coordinator != detect(SLURM | {"SLURM_STEP_ID": "1"}).coordinator


@pytest.fixture
def tpu_machine():
    attributes = {}

    class Metadata(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            value = attributes.get(
                self.path.removeprefix("/computeMetadata/v1/instance/attributes/")
            )
            allowed = self.headers["Metadata-Flavor"] == "Google" and "broken" not in attributes
            self.send_response(403 if not allowed else 404 if value is None else 200)
            self.end_headers()
            self.wfile.write((value or "").encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"127.0.0.1:{server.server_port}"
        yield {"TPU_ML_PLATFORM": "JAX", "GCE_METADATA_IP": address}, attributes
        server.shutdown()


def test_cloud_tpu(tpu_machine):
    env, attributes = tpu_machine
    assert detect(env) is None
    attributes |= {"worker-network-endpoints": "w0:1:10.0.0.5", "agent-worker-number": "0"}
    assert detect(env) is None
    attributes["worker-network-endpoints"] += ",w1:2:10.0.0.6"
    attributes["agent-worker-number"] = "1"
    place = detect(env)
    assert (place.coordinator.host, place.size, place.rank) == ("10.0.0.5", 2, 1)
    attributes["tpu-env"] = "".join(f"{key}: '{value}'\n" for key, value in SLICES.items())
    place = detect(env)
    assert (place.coordinator.host, place.size, place.rank) == ("head.tpu", 4, 3)
    attributes["broken"] = ""
    with pytest.raises(RuntimeError, match="metadata service"):
        detect(env)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"FNPAR_RANK": "1"}, "FNPAR_PROCESSES is not set"),
        ({"FNPAR_PROCESSES": "two"}, "FNPAR_PROCESSES is 'two'"),
        ({"FNPAR_PROCESSES": "2", "FNPAR_RANK": "1"}, "needs FNPAR_COORDINATOR"),
        ({"FNPAR_PROCESSES": "2", "FNPAR_RANK": "2", "FNPAR_COORDINATOR": "a:1"}, "from 0 to 1"),
        (SLURM | {"FNPAR_COORDINATOR": "a:70000"}, "must be HOST:PORT"),
        (MPI | {"OMPI_MCA_orte_hnp_uri": ""}, "needs FNPAR_COORDINATOR"),
    ],
)
def test_mistakes_are_named(env, message):
    with pytest.raises(UsageError, match=message):
        detect(env)


@pytest.mark.parametrize("value", ["0", "-1", "nan", "soon"])
def test_a_bad_timeout_is_refused(monkeypatch, value):
    monkeypatch.setenv("FNPAR_STALL_TIMEOUT", value)
    with pytest.raises(UsageError, match=f"FNPAR_STALL_TIMEOUT is '{value}'"):
        timeouts.stall()
    assert timeouts.stall(7) == 7
