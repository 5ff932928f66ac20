"""What it takes to run Apache Kafka: Java, and the official jars, resolved by Maven once and cached."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from outbox.console.sandbox.process import Process, Workspace
from outbox.errors import OutboxError

POM = Path(__file__).with_name("pom.xml")
COPY_DEPENDENCIES = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
MINIMUM_JAVA = 17
DOWNLOAD_SECONDS = 600


class KafkaUnavailableError(OutboxError):
    """This machine lacks something that a real Kafka broker needs."""


def find_java() -> str:
    java = shutil.which("java")
    if java is None or _major_version(java) < MINIMUM_JAVA:
        raise KafkaUnavailableError(f"Kafka needs Java {MINIMUM_JAVA} or later on PATH. Install it, and Maven.")
    return java


def kafka_classpath() -> str:
    """Return the class path of the broker and its clients."""
    return classpath("Kafka", POM)


def classpath(name: str, pom: Path) -> str:
    """Return the class path of a POM's dependencies, downloading the jars on first use."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "outbox"
    jars = cache / f"{name.lower()}-{hashlib.sha256(pom.read_bytes()).hexdigest()[:12]}"
    if not jars.exists():
        _download_once(name, pom, jars)
    return os.pathsep.join(sorted(map(str, jars.glob("*.jar"))))


def _major_version(java: str) -> int:
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    match = re.search(r'version "(\d+)', banner)
    return int(match[1]) if match else 0


def _download_once(name: str, pom: Path, jars: Path) -> None:
    maven = shutil.which("mvn")
    if maven is None:
        raise KafkaUnavailableError(f"{name}'s jars are fetched with Maven, and `mvn` is not on PATH. Install Maven.")
    jars.parent.mkdir(parents=True, exist_ok=True)
    # Sandboxes that start together take turns, as neither our cache nor Maven's is safe for concurrent writers.
    with jars.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jars.exists():
            _download(maven, name, pom, jars)


def _download(maven: str, name: str, pom: Path, jars: Path) -> None:
    print(f"Fetching {name} with Maven into {jars} (first use only).", file=sys.stderr)
    command = [maven, "--quiet", "--batch-mode", COPY_DEPENDENCIES, "-DincludeScope=runtime", "-DoutputDirectory=jars"]
    with closing(Workspace("download", parent=jars.parent)) as staging:
        shutil.copy(pom, staging.path / "pom.xml")
        try:
            Process("Maven", command, staging).run(DOWNLOAD_SECONDS)
        except OutboxError as error:
            reason = f"{name}'s jars could not be fetched; check Maven's settings. {error}"
            raise KafkaUnavailableError(reason) from None
        # The rename is atomic, so a cache folder that exists is complete.
        (staging.path / "jars").rename(jars)
