"""The Dockerfile, the files in deploy/ and the guide's systemd unit fit the real server, and pass their own linters."""

import configparser
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import ROOT
from tests.pages import read_page
from tests.server.stub import Process
from tests.shell import CLI
from visualgen.cookbook import FOLDERS

DEPLOY = ROOT / "deploy"
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
STATEFUL_SET, SERVICE, HEADLESS_SERVICE, BUDGET = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
POD = STATEFUL_SET["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
PROBES = {name: CONTAINER[f"{name}Probe"]["httpGet"] for name in ("startup", "readiness", "liveness")}
GUIDE = ROOT / "docs/guides/deploy.md"
EXIT_SECONDS = 20  # what a supervisor must allow beyond the drain


def instruction(name):
    """Return the JSON list that follows an instruction of the Dockerfile."""
    return json.loads(re.search(rf"^{name} [^\[]*(\[.*\])$", DOCKERFILE, re.MULTILINE)[1])


def options_of(command):
    """Parse a command line that runs `visualgen serve`, with the real parser."""
    arguments = command[command.index("serve") + 1 :]
    return (
        CLI.commands["serve"].make_context("serve", arguments, parent=CLI.make_context("visualgen", ["serve"])).params
    )


def pod_options():
    return options_of(instruction("ENTRYPOINT") + CONTAINER["args"])


def systemd_unit():
    (text,) = [text for text, language in read_page(GUIDE).blocks if language == "ini"]
    return text


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}: run `make test-slow` as root")


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_the_image_serves_on_its_exposed_port_and_stores_in_a_volume():
    options = options_of(instruction("ENTRYPOINT") + instruction("CMD"))
    assert options["host"] == "0.0.0.0" and options["log_format"] == "json"
    assert f"\nEXPOSE {options['port']}\n" in DOCKERFILE
    assert urlsplit(instruction("HEALTHCHECK")[-1]).port == options["port"]
    assert str(Path(options["storage"]).parent) in instruction("VOLUME")


def test_the_build_gets_what_the_package_is_made_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    copied = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert {*FOLDERS, project["name"], project["readme"], "pyproject.toml", "setup.py", "constraints.txt"} <= copied
    assert [name for name in copied if not (ROOT / name).exists()] == []
    extras = re.search(r"^ARG EXTRAS=(.+)", DOCKERFILE, re.MULTILINE)[1].split(",")
    assert set(extras) <= set(project["optional-dependencies"])


def test_the_pod_has_the_images_port_user_and_volumes():
    options = pod_options()
    assert (ROOT / options["config"]).is_file()
    assert CONTAINER["ports"] == [{"name": "http", "containerPort": options["port"]}]
    assert {probe["port"] for probe in PROBES.values()} == {"http"}
    assert "\nUSER {runAsUser}:{runAsGroup}\n".format(**POD["securityContext"]) in DOCKERFILE
    claims = {claim["metadata"]["name"] for claim in STATEFUL_SET["spec"]["volumeClaimTemplates"]}
    kept = {mount["mountPath"] for mount in CONTAINER["volumeMounts"] if mount["name"] in claims}
    assert kept == set(instruction("VOLUME"))


def test_the_services_the_budget_and_prometheus_find_the_pods():
    labels = STATEFUL_SET["spec"]["template"]["metadata"]["labels"]
    assert SERVICE["spec"]["selector"] == HEADLESS_SERVICE["spec"]["selector"] == labels
    assert BUDGET["spec"]["selector"]["matchLabels"] == labels
    name = HEADLESS_SERVICE["metadata"]["name"]
    assert STATEFUL_SET["spec"]["serviceName"] == name
    assert HEADLESS_SERVICE["spec"]["publishNotReadyAddresses"]  # or a draining replica's jobs cannot be fetched
    (scrape,) = yaml.safe_load((DEPLOY / "prometheus.yaml").read_text())["scrape_configs"]
    (port,) = HEADLESS_SERVICE["spec"]["ports"]
    assert scrape["dns_sd_configs"][0]["names"][0].startswith(f"_{port['name']}._tcp.{name}.")


def test_kubernetes_waits_out_the_pause_and_the_drain():
    program, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert program == "sleep"
    assert POD["terminationGracePeriodSeconds"] >= int(pause) + pod_options()["drain_seconds"] + EXIT_SECONDS


def test_docker_waits_out_the_drain():
    timeouts = re.findall(r"--stop-timeout (\d+)", GUIDE.read_text())
    drain_seconds = options_of(instruction("ENTRYPOINT") + instruction("CMD"))["drain_seconds"]
    assert timeouts and min(map(int, timeouts)) >= drain_seconds + EXIT_SECONDS


def test_systemd_waits_out_the_drain_and_leaves_the_worker_to_the_server():
    unit = configparser.ConfigParser(interpolation=None, strict=False)
    unit.read_string(systemd_unit().replace("\\\n", " "))
    service = unit["Service"]
    options = options_of(shlex.split(service["ExecStart"]))
    assert service.getint("TimeoutStopSec") >= options["drain_seconds"] + EXIT_SECONDS
    assert service["KillMode"] == "mixed"


def probe_statuses(server):
    paths = {probe["path"] for probe in PROBES.values()} | {urlsplit(instruction("HEALTHCHECK")[-1]).path}
    return {server.get(path).status_code for path in paths}


def test_the_server_answers_each_probe(server):
    assert probe_statuses(server) == {200}


@pytest.mark.slow
def test_the_probes_need_no_key(tmp_path):
    with Process(tmp_path, "--api_key", "secret") as server:
        assert probe_statuses(server) == {200}
        assert server.get("/v1/models").status_code == 401


def test_the_alerts_and_the_guide_name_only_metrics_that_the_server_has(server):
    server.post("/v1/videos/sync").raise_for_status()
    families = text_string_to_metric_families(server.get("/metrics", headers={"Accept": "text/plain"}).text)
    served = {sample.name for family in families for sample in family.samples}
    named = set(re.findall(r"\bvisualgen_\w+", (DEPLOY / "alerts.yaml").read_text() + GUIDE.read_text()))
    assert named and named <= served


@pytest.mark.slow
def test_the_dockerfile_passes_hadolint():
    run(Path(sys.executable).with_name("hadolint"), "--failure-threshold", "style", "Dockerfile")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.32", "1.37"])
def test_the_manifests_fit_kubernetes_schemas(version):
    validate = Path(sys.executable).with_name("kubernetes-validate")
    output = run(validate, "--strict", "--kubernetes-version", version, "deploy/kubernetes.yaml")
    assert output.count("passed for resource") == 4  # an unknown kind would be only a warning


@pytest.mark.slow
@needs("promtool")
def test_prometheus_takes_the_config_and_each_alert_fires_when_it_should():
    run("promtool", "check", "config", "--syntax-only", "deploy/prometheus.yaml")  # the key's file is not here
    run("promtool", "check", "rules", "deploy/alerts.yaml")
    run("promtool", "test", "rules", "tests/server/alert_cases.yaml")


@pytest.mark.slow
@needs("systemd-analyze")
def test_systemd_takes_the_unit(tmp_path):
    installed = str(Path(sys.executable).with_name("visualgen"))
    unit = tmp_path / "visualgen.service"
    unit.write_text(re.sub(r"(?<=ExecStart=)\S+", installed, systemd_unit()))
    assert unit.name not in run("systemd-analyze", "verify", unit)  # an unknown key is only a warning
