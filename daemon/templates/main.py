"""Greets its arguments."""

import sys


def main() -> int:
    print("Hello,", " ".join(sys.argv[1:]) or "world")
    return 0


if __name__ == "__main__":
    sys.exit(main())
