"""`rudnn`, and `python -m rudnn_conformance` where the package is not installed."""

from rudnn_conformance._cli.app import app


def main() -> None:
    app(prog_name="rudnn")


if __name__ == "__main__":
    main()
