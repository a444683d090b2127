"""Prints, as JSON, the device that the parts will use and the versions that they will find."""

import json
import os
import platform
from importlib import metadata

import torch

from visualgen.doctor.installation import check_driver
from visualgen.kernels.measure import device_name

PACKAGES = ("triton", "diffusers", "transformers")


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    versions = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda}
    machine = {
        "device": device,
        "name": device_name(device),
        "cores": os.cpu_count(),
        "versions": versions | {package: version_of(package) for package in PACKAGES},
    }
    if device == "cuda":
        machine["driver"] = next(check_driver()).text
        machine["capability"] = torch.cuda.get_device_capability()
        machine["free_bytes"], machine["total_bytes"] = torch.cuda.mem_get_info()
    print(json.dumps(machine))
