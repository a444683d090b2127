"""`visualgen doctor`, for an installation on which the `visualgen` command itself does not start."""

import sys

from visualgen.doctor import PICTURE, print_report

if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit("error: this takes no arguments; `visualgen doctor` does")
    sys.exit(print_report(None, PICTURE))
