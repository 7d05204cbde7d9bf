"""The manifests, as a real API server judges them. It has no node, so it starts no pod."""

import subprocess
import time

import pytest
import trustme
import yaml

from mmhandoff.rpc import names
from tests.images import files
from tests.support.services import Process, free_address

DNS_CACHE_SECONDS = 30  # of CoreDNS, as kubeadm sets it up


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Its namespace warns of any pod that breaks the `restricted` security standard."""
    folder, authority = tmp_path_factory.mktemp("cluster"), trustme.CA()
    authority.cert_pem.write_to_path(ca := folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    store, peer, api = f"http://{free_address()}", f"http://{free_address()}", free_address()
    etcd = [
        files.CLUSTER / "etcd",
        f"--data-dir={folder}/etcd",
        f"--initial-cluster=default={peer}",
    ]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
    server = [files.CLUSTER / "kube-apiserver", f"--etcd-servers={store}"]
    server += ["--bind-address=127.0.0.1", f"--secure-port={api.split(':')[1]}"]
    server += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += [f"--token-auth-file={folder}/tokens", "--service-account-issuer=test"]
    server += ["--service-cluster-ip-range=10.96.0.0/24"]
    for name in ("tls-cert", "tls-private-key", "service-account-key"):
        server.append(f"--{name}-file={folder}/pem")
    server.append(f"--service-account-signing-key-file={folder}/pem")

    def run(*words, text=None):
        command = [files.CLUSTER / "kubectl", "--kubeconfig=/dev/null", f"--server=https://{api}"]
        command += [f"--certificate-authority={ca}", "--token=secret", f"--cache-dir={folder}"]
        return subprocess.run([*command, *words], input=text, capture_output=True, text=True)

    with Process(etcd), Process(server) as running:
        label = "pod-security.kubernetes.io/warn=restricted"
        while run("label", "namespace", "default", label).returncode:
            assert running.process.poll() is None
            time.sleep(0.5)
        yield run


def admit(kubectl, text):
    """PodMonitor is the Prometheus Operator's kind, which a bare API server does not know."""
    known = [each for each in yaml.safe_load_all(text) if each["kind"] != "PodMonitor"]
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"]
    done = kubectl("create", *flags, text=yaml.safe_dump_all(known))
    return done.returncode, done.stderr


def test_an_api_server_admits_every_form_with_no_warning(kubectl):
    for text in (files.MANIFESTS.read_text(), *map(files.rendered, ("base", "autoscaled"))):
        assert admit(kubectl, text) == (0, "")


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("startupProbe", "startProbe", "startProbe"),
        ("fieldPath: status.podIP", "fieldPath: status.ip", "status.ip"),
        ("  name: shm\n      - ", "  name: other\n      - ", '"shm"'),
        ("maxSurge: 1", "maxSurge: 0", "maxUnavailable"),
        ("AlwaysAllow", "Always", "unhealthyPodEvictionPolicy"),
        ("maxReplicas: 8", "maxReplicas: 1", "maxReplicas"),
        ("averageValue: 700m", "value: 700m", "averageValue"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
    ],
)
def test_an_api_server_refuses_a_planted_mistake(kubectl, right, wrong, named):
    status, message = admit(kubectl, files.rendered("autoscaled").replace(right, wrong))
    assert status != 0
    assert named in message


@pytest.mark.parametrize("name", ["encoder", "engine"])
def test_each_selector_and_port_leads_to_its_own_pods(name):
    objects = files.split()
    pods = {key: each["spec"]["template"] for key, each in objects["Deployment"].items()}
    pods["one-pod"] = files.manifests()["StatefulSet"]["spec"]["template"]

    def selected(labels):
        return {
            key for key, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()
        }

    service, monitor = objects["Service"][name]["spec"], objects["PodMonitor"]["mmhandoff"]["spec"]
    budget = objects["PodDisruptionBudget"][name]["spec"]
    assert selected(service["selector"]) == selected(budget["selector"]["matchLabels"]) == {name}
    assert selected(monitor["selector"]["matchLabels"]) == {"encoder", "engine"}
    [container] = pods[name]["spec"]["containers"]
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert all(ports[each["name"]] == each["port"] for each in service["ports"])
    assert sum(each["port"] in ports for each in monitor["podMetricsEndpoints"]) == 1
    assert (service.get("clusterIP") == "None") == (name == "encoder")
    assert pods[name]["spec"]["enableServiceLinks"] is False


def test_only_the_autoscaler_sets_the_number_of_encoders_and_its_metrics_have_rules():
    objects = files.split()
    autoscaler = objects["HorizontalPodAutoscaler"]["encoder"]["spec"]
    encoder = objects["Deployment"]["encoder"]
    assert autoscaler["scaleTargetRef"]["name"] == encoder["metadata"]["name"]
    assert "replicas" not in encoder["spec"]
    assert (
        autoscaler["minReplicas"]
        == files.split("base")["Deployment"]["encoder"]["spec"]["replicas"]
    )
    metrics = {each["pods"]["metric"]["name"] for each in autoscaler["metrics"]}
    assert metrics == set(files.adapter_rules())


def test_a_pod_outlasts_its_dns_record_and_drains_while_it_is_still_allowed():
    spans = {}
    for name, drain in (("encoder", "drain-seconds"), ("engine", "shutdown-timeout")):
        pod = files.split()["Deployment"][name]["spec"]["template"]["spec"]
        [container] = pod["containers"]
        delay = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
        spans[name] = delay, delay + int(files.flag(container, drain))
        assert pod["terminationGracePeriodSeconds"] > spans[name][1]
    assert spans["encoder"][0] > DNS_CACHE_SECONDS + names._REFRESH_SECONDS
    assert spans["encoder"][1] <= names._GRACE_SECONDS
