"""Installs the servers' programs into a cache that all checkouts share."""

import asyncio
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import rattler

from dev.stack.server import StackError

TEMPORAL = ("temporalio-cli=1.7.0",)
MINIO = ("minio-server=2025.01.20.14.49.07",)
JAVA = ("opensearch=3.5.0", "maven=3.9")
NODE = ("nodejs>=20",)
GO = ("go-nocgo>=1.26",)
POSTGRES = ("postgresql",)
RCLONE = ("rclone",)
HELM = ("kubernetes-helm=4",)
KUBERNETES = ("kubernetes-server", "etcd")
COMPOSE = ("docker-compose=5",)

_KAFKA_POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>histvault</groupId><artifactId>kafka</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>4.1.2</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""


def is_root() -> bool:
    return os.geteuid() == 0


def cache_dir() -> Path:
    # OpenSearch refuses to run as root, and the user it runs as cannot enter root's home.
    locate = platformdirs.site_cache_path if is_root() else platformdirs.user_cache_path
    return locate("histvault-stack", ensure_exists=True)


@contextmanager
def _locked(name: str) -> Iterator[None]:
    with (cache_dir() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _install_once(label: str, recipe: str, install: Callable[[Path], object]) -> Path:
    folder = cache_dir() / f"{label}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    with _locked(folder.name):
        if not (folder / ".installed").exists():
            print(f"Installing {label} into {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            install(folder)
            (folder / ".installed").touch()
    return folder


def conda_prefix(specs: tuple[str, ...]) -> Path:
    async def install(folder: Path) -> None:
        machine = rattler.VirtualPackage.detect()
        packages = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        await rattler.install(packages, folder, show_progress=False)

    label = specs[0].partition("=")[0]
    return _install_once(label, " ".join(specs), lambda folder: asyncio.run(install(folder)))


def temporal_cli() -> Path:
    return conda_prefix(TEMPORAL) / "bin/temporal"


def java_home() -> Path:
    return conda_prefix(JAVA) / "lib/jvm"


def kafka_classpath() -> str:
    def install(folder: Path) -> None:
        (folder / "pom.xml").write_text(_KAFKA_POM)
        # The machine's own Maven knows its proxies and certificates.
        maven, env = shutil.which("mvn"), dict(os.environ)
        if maven is None:
            maven, env["JAVA_HOME"] = str(conda_prefix(JAVA) / "bin/mvn"), str(java_home())
        goal = ["dependency:copy-dependencies", "-DoutputDirectory=libs", "-DincludeScope=runtime"]
        subprocess.run([maven, "-B", "-q", "-U", *goal], cwd=folder, env=env, check=True)

    return f"{_install_once('kafka', _KAFKA_POM, install)}/libs/*"


def azurite() -> list[str | Path]:
    """The command that runs Azure's own Blob Storage emulator."""
    package = "azurite@3"
    node = Path(shutil.which("npm") or conda_prefix(NODE) / "bin/npm").with_name("node")

    def install(folder: Path) -> None:
        env = os.environ | {"PATH": f"{node.parent}{os.pathsep}{os.environ['PATH']}"}
        options = [
            "--silent",
            "--no-audit",
            "--no-fund",
            "--ignore-scripts",
            "--prefix",
            str(folder),
        ]
        subprocess.run(["npm", "install", *options, package], env=env, check=True)

    return [node, _install_once("azurite", package, install) / "node_modules/.bin/azurite-blob"]


def go(*arguments: str | Path, cwd: Path, **env: str) -> str:
    program = shutil.which("go") or conda_prefix(GO) / "bin/go"
    env = os.environ | {"CGO_ENABLED": "0", **env}
    return subprocess.check_output([program, *arguments], cwd=cwd, env=env, text=True)


def temporal_ui() -> Path:
    """Temporal's stock Web UI. The dev server's own copy cannot be pointed at another address."""
    package = "github.com/temporalio/ui-server/v2/cmd/server@v2.49.1"
    folder = _install_once("ui", package, lambda to: go("install", package, cwd=to, GOBIN=str(to)))
    return folder / "server"


def chromium() -> str:
    """The one on the PATH. As root on Debian, a missing one is installed."""
    names = ("chromium", "chromium-browser", "google-chrome")
    with _locked("apt"):
        if not any(map(shutil.which, names)) and is_root() and shutil.which("apt-get"):
            subprocess.run(["apt-get", "update", "-qq"], check=True)
            install = ["apt-get", "install", "-qq", "--no-install-recommends", "chromium"]
            subprocess.run(install, check=True)
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        raise StackError("The browser tests need Chromium or Chrome on the PATH.")
    return path


def prometheus_program(name: str) -> str:
    """conda-forge has no promtool. Debian's package is only unpacked, or it would start."""

    def unpack(folder: Path) -> None:
        if not shutil.which("apt-get"):
            raise StackError(f"This needs Prometheus's {name} on the PATH.")
        with _locked("apt"):
            if is_root():
                subprocess.run(["apt-get", "update", "-qq"], check=True)
            subprocess.run(["apt-get", "download", "-qq", "prometheus"], cwd=folder, check=True)
        subprocess.run(["dpkg", "--extract", next(folder.glob("*.deb")), folder], check=True)

    return shutil.which(name) or str(_install_once("prometheus", "deb", unpack) / "usr/bin" / name)
