"""`visualgen doctor`: checks this installation, and prints a report that is safe to paste into a bug report.

It must run where other packages are broken, so its modules import them only inside the checks.
"""

import os
import re
from functools import partial
from pathlib import Path

from visualgen.doctor import installation, trials
from visualgen.doctor.checks import Check, Diagnosis, run_checks
from visualgen.errors import printable

PICTURE = Path("visualgen-doctor.png")
SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
HUB_TOKEN_OR_URL_LOGIN = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s]+(?=@)")
SHORTEST_SECRET = 6  # hiding the "false" of TOKENIZERS_PARALLELISM would only garble the report
LONGEST_TEXT = 500


def list_checks(device: str | None, picture: Path) -> list[Check]:
    """List the checks in the order of the report."""
    return [
        Check("system", installation.describe_system),
        *(Check(package, partial(installation.check_package, package)) for package in installation.PACKAGES),
        Check("compiler", installation.check_compiler),
        Check("NVIDIA driver", installation.check_driver),
        Check("host memory", installation.describe_host),
        Check("device", partial(installation.describe_devices, device)),
        Check("CPU kernel", partial(installation.check_cpu_kernel, device)),
        Check("Triton", partial(installation.check_triton, device)),
        Check("attention", partial(trials.check_attention, device)),
        Check("vendors' attention", partial(trials.check_vendors, device)),
        Check("weights", partial(trials.check_weight_formats, device)),
        Check("picture", partial(trials.check_picture, device, picture)),
        Check("MP4", trials.check_video),
        Check("OpenCV", trials.check_opencv),
    ]


def redact(text: str) -> str:
    """Take out secrets, and the user's name in paths. Other libraries' errors can quote anything."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET:
            text = text.replace(value, "[hidden]")
    text = HUB_TOKEN_OR_URL_LOGIN.sub("[hidden]", text)
    return text.replace(os.path.expanduser("~") + os.sep, "~" + os.sep)  # noqa: PTH111 (it never raises)


def format_line(diagnosis: Diagnosis) -> str:
    text = " ".join(redact(diagnosis.text).split())[:LONGEST_TEXT]
    return f"{diagnosis.status:5} {diagnosis.name:34} {printable(text)}"


def print_report(device: str | None, picture: Path) -> int:
    """Run every check, print each line as it comes, and return the exit code: 1 if anything failed."""
    failed = []
    print("```text")
    for diagnosis in run_checks(list_checks(device, picture)):
        print(format_line(diagnosis), flush=True)
        if diagnosis.status == "FAIL":
            failed.append(diagnosis.name)
    print("```")
    if failed:
        print(f"Failed: {', '.join(failed)}.")
        return 1
    print("Nothing failed.")
    return 0
