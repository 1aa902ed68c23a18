"""Builds the environment `env` in the current folder: build.py UV [OPTIONS...]. With an empty UV, it uses pip.

It installs `requirements.txt`, and the dependencies of any `pyproject.toml`. Packages in any `hashes.txt` must match
those hashes. It lists the hashes of what it has installed in `resolved.txt`, if the installer can report them.

It runs in a sandbox, with `-I`. No interpreter of the new environment starts once a package is in it, since that
would run the package's `.pth` files.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import venv
from pathlib import Path

ENV = Path("env").absolute()
PYTHON = str(ENV / "bin/python3")
HASHES, RESOLVED, REPORT = Path("hashes.txt"), Path("resolved.txt"), Path("report.json")
# A `#!` line with the interpreter's path or, for a long path, the three lines of shell that installers write.
LAUNCHER = re.compile(rb"#!(?:/bin/sh\n'''exec' [^\n]*python[^\n]*\n' '''|[^\n]*/env/bin/python[^\n]*)\n")


def pip() -> list[str]:
    """The base interpreter's own if it can install elsewhere, or else one in the environment."""
    own = [sys.executable, "-I", "-m", "pip", "--python", PYTHON]
    if subprocess.run([*own, "--version"], capture_output=True).returncode == 0:
        return own
    if subprocess.run([PYTHON, "-Im", "ensurepip"], capture_output=True).returncode != 0:
        sys.exit("error: there is neither uv nor pip; install uv, or the python3-venv package")
    return [PYTHON, "-Im", "pip"]


def run_installer(command: list[str]) -> None:
    if subprocess.run(command).returncode != 0:
        sys.exit(1)


def install_with_uv(uv: str, options: list[str]) -> None:
    inputs = [name for name in ("requirements.txt", "pyproject.toml") if Path(name).exists()]
    options = [*options, "--no-config", "--cache-dir", "cache"]
    command = [uv, "pip", "install", "--python", PYTHON, *options, *(f"--requirement={name}" for name in inputs)]
    run_installer([*command, f"--constraint={HASHES}"] if HASHES.exists() else command)
    command = [uv, "pip", "compile", "--python", sys.executable, "--generate-hashes", *inputs]
    command += [option for option in options if option != "--require-hashes"]
    # The cache has the index's pages as the installation saw them, unless the index forbids storing them.
    for network_options in (["--offline"], []):
        result = subprocess.run([*command, *network_options], capture_output=True)
        if result.returncode == 0:
            RESOLVED.write_bytes(result.stdout)
            return


def read_expected_hashes() -> dict[str, set[str]]:
    expected: dict[str, set[str]] = {}
    for line in HASHES.read_text().splitlines() if HASHES.exists() else []:
        expected.setdefault(line.partition("==")[0], set()).update(re.findall(r"--hash=sha256:(\w+)", line))
    return expected


def install_with_pip(options: list[str]) -> None:
    """Checks the hashes from pip's report, because pip itself checks either every package or none."""
    expected = read_expected_hashes()
    command = [*pip(), "--isolated", "--disable-pip-version-check", "install", "--no-cache-dir", "--no-compile"]
    command += ["--no-input", "--retries", "1", "--progress-bar", "off", "--no-warn-script-location"]
    if expected or b"--report" in subprocess.run([*command, "--help"], capture_output=True).stdout:
        command.append(f"--report={REPORT}")
    if expected:
        # The code of a source distribution would run before its hash is checked.
        command.append("--only-binary=" + ",".join(expected))
    run_installer([*command, *options, "--requirement=requirements.txt"])
    lines = []
    for item in json.loads(REPORT.read_bytes())["install"] if expected or REPORT.exists() else []:
        name, version = re.sub(r"[-_.]+", "-", item["metadata"]["name"]).lower(), item["metadata"]["version"]
        archive = item["download_info"].get("archive_info", {})
        digest = archive.get("hashes", {}).get("sha256") or archive.get("hash", "").partition("sha256=")[2]
        if name in expected and digest not in expected[name]:
            sys.exit(f"error: hash mismatch for {name}=={version}: its SHA-256 is {digest or 'not reported'}")
        if digest:
            lines.append(f"{name}=={version} --hash=sha256:{digest}\n")
    RESOLVED.write_text("".join(lines))


def main() -> None:
    uv, *options = sys.argv[1:]
    venv.create(ENV, symlinks=True)
    if uv:
        install_with_uv(uv, options)
    else:
        install_with_pip(options)
    # The environment is mounted at another path than this one, and is first on PATH there.
    for program in (ENV / "bin").iterdir():
        code = b"" if program.is_symlink() or not program.is_file() else program.read_bytes()
        launcher = LAUNCHER.match(code)
        if launcher:
            program.write_bytes(b"#!/usr/bin/env python3\n" + code[launcher.end() :])
    print("Compiling bytecode", flush=True)
    # Packages ship files that do not compile, and that is no reason to fail.
    subprocess.run([sys.executable, "-I", "-S", "-W", "ignore", "-m", "compileall", "-qq", "-j0", str(ENV / "lib")])


if __name__ == "__main__":
    main()
