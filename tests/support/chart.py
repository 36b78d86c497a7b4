import json
import subprocess
from pathlib import Path

import yaml
from programs import program

K8S = Path(__file__).parents[2] / "k8s"


def render(*profiles, **values):
    """The chart's objects. Raises ValueError with Helm's message."""
    files = [word for profile in profiles for word in ("--values", K8S / "chart" / f"{profile}.yaml")]
    command = [program("helm"), "template", "agents", K8S / "chart", *files, "--values", "-"]
    run = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if run.returncode:
        raise ValueError(run.stderr)
    return [each for each in yaml.safe_load_all(run.stdout) if each]


def one(objects, kind):
    (found,) = [each for each in objects if each["kind"] == kind]
    return found


def groups(objects):
    """The head's, and the workers'."""
    (spec,) = [each["spec"] for each in objects if each["kind"] in ("RayService", "RayJob")]
    cluster = spec.get("rayClusterConfig") or spec["rayClusterSpec"]
    return cluster["headGroupSpec"], *cluster["workerGroupSpecs"]


def variables(group):
    return {each["name"]: each["value"] for each in container(group)["env"] if "value" in each}


def container(group):
    return group["template"]["spec"]["containers"][0]
