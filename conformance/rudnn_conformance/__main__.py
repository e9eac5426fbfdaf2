"""`rudnn`, and `python -m rudnn_conformance` where the package is not installed."""

import atexit
import gc

from rudnn_conformance._cli.app import app


def main() -> None:
    atexit.register(gc.freeze)  # collecting torch's objects would take a second, on top of any time limit
    app(prog_name="rudnn")


if __name__ == "__main__":
    main()
