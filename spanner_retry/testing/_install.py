"""`spanner-retry emulator install`: fetch Google's build of the emulator into the user's cache."""

import base64
import hashlib
import platform
import re
import shutil
import tarfile
import tempfile
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any

from .._cli.common import Refusal
from ._launch import VERSION, installed_binary

_RELEASES = "https://storage.googleapis.com/cloud-spanner-emulator/releases"
_BUILDS = {("Linux", "x86_64"): "linux_amd64", ("Linux", "aarch64"): "linux_arm64"}


def add_to(commands: Any) -> None:
    about = f"download Google's emulator {VERSION} for Linux into your cache"
    command = commands.add_parser("emulator", help=about, description=about)
    command.add_argument("action", choices=["install"])
    command.set_defaults(run=lambda _: _install())


def _install() -> None:
    """Put `emulator_main` in the cache in one step, so that a failure leaves no part of it."""
    binary, build = installed_binary(), _BUILDS.get((platform.system(), platform.machine()))
    if build is None:
        print(f"Google builds no emulator for {platform.system()} on {platform.machine()}.")
        raise Refusal("start Docker, and the tests will run the emulator's image there.")
    if not shutil.which(binary):
        url = f"{_RELEASES}/{VERSION}/cloud-spanner-emulator_{build}-{VERSION}.tar.gz"
        print(f"Downloading {url}", flush=True)
        try:
            nearest = next(each for each in binary.parents if each.exists())
            with tempfile.TemporaryDirectory(dir=nearest) as folder:
                unpacked = _unpack(_download(url, Path(folder, "archive")))
                binary.parent.mkdir(parents=True, exist_ok=True)
                unpacked.replace(binary)
        except (OSError, EOFError, HTTPException, tarfile.TarError) as error:
            raise Refusal(f"could not install the emulator: {error}. Run this again.") from None
    print(f"The emulator is at {binary}")


def _download(url: str, archive: Path) -> Path:
    """Fetch a file, and hold it against the hash that Cloud Storage sends with it."""
    with urllib.request.urlopen(url, timeout=30) as reply:
        hashes, content = ",".join(reply.headers.get_all("x-goog-hash", [])), reply.read()
    sent = dict(re.findall(r"(\w+)=([^,\s]+)", hashes))
    kind = "md5" if "md5" in sent else "crc32c"  # A file that was uploaded in parts has no MD5.
    if kind not in sent or base64.b64encode(_digest(kind, content)).decode() != sent[kind]:
        raise OSError("the server sent no hash that matches the download")
    archive.write_bytes(content)
    return archive


def _digest(kind: str, content: bytes) -> bytes:
    if kind == "md5":
        return hashlib.md5(content, usedforsecurity=False).digest()
    try:
        from google_crc32c import Checksum
    except ImportError:
        raise Refusal("checking the download needs `pip install spanner-retry[testing]`.") from None
    return bytes(Checksum(content).digest())  # type: ignore[no-untyped-call]


def _unpack(archive: Path) -> Path:
    """Copy `emulator_main` out of the archive. No name in the archive chooses what is written."""
    binary = archive.with_name("emulator_main")
    with tarfile.open(archive) as members:
        for member in members:
            source = member.isfile() and members.extractfile(member)
            if source and Path(member.name).name == binary.name:
                binary.write_bytes(source.read())
                binary.chmod(0o755)
                return binary
    raise OSError("the download has no emulator_main")
