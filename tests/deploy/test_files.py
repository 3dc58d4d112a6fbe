"""The deployment files, as far as they can be checked with no engine and no Kubernetes."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def cluster_spec(name):
    spec = yaml.safe_load((DEPLOY / name).read_text())["spec"]
    return spec.get("rayClusterSpec", spec)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["raycluster.yaml", "rayjob.yaml"])
def test_pods_follow_the_kubernetes_schema_and_run_this_release(name):
    import kubernetes_validate

    spec = cluster_spec(name)
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.34", strict=True)
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        assert pod["spec"]["containers"][0]["image"] == f"haloband:{version('haloband')}"
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(pod | {"spec": {"container": []}}, "1.34", strict=True)


def test_the_image_is_built_from_what_exists_and_is_not_root():
    copied = {name for line in re.findall("COPY (.+) ", DOCKERFILE) for name in line.split()}
    allowed = re.findall("^!(.+)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    assert copied == set(allowed)
    assert all((DEPLOY.parent / name).exists() for name in copied)
    *_, gpu, cpu = DOCKERFILE.split("\nFROM ")
    assert "\nUSER 1000\n" in gpu
    assert "\nUSER 1000\n" in cpu
    extras = re.search(r"whl\)\[(.+?)\]", DOCKERFILE)[1].split(",")
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
    assert set(extras) <= set(project["optional-dependencies"])


def compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            found = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
            if not found.returncode and not found.stdout.startswith("1."):
                return [*command, "-f", DEPLOY / "compose.yaml", "config", "--format", "json"]
    return pytest.skip("Docker Compose 2 or later is not installed")


def test_compose_accepts_the_file_only_with_tokens_and_publishes_on_loopback(tmp_path):
    given = {"RAY_AUTH_TOKEN": "a", "HALOBAND_TOKEN": "b", "HALOBAND_DATA": str(tmp_path)}
    shown = subprocess.run(compose(), env=os.environ | given, capture_output=True, check=True)
    services = json.loads(shown.stdout)["services"]
    assert set(services) == {"head", "worker", "service"}
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 2
    for name in given:
        refused = subprocess.run(
            compose(), env=os.environ | given | {name: ""}, capture_output=True
        )
        assert name.encode() in refused.stderr
        assert refused.returncode
