"""Getting a provider's prices from where `DSTACKD_CATALOGUE_URL` points: a server, a folder or a file."""

import base64
import codecs
import http.client
import io
import re
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import SplitResult, unquote, urlsplit

from backends.catalogue import BrokenCatalogue, PriceList, read_rows
from backends.types import BackendType

MAX_BYTES = 64 * 2**20  # Of one file, packed or not.
SILENCE_SECONDS = 10
DOWNLOAD_SECONDS = 120

_VERSION = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


@dataclass(frozen=True)
class Edition:
    text: str
    version: str = ""  # Only the public layout has one.

    def read(self) -> PriceList:
        rows = read_rows(self.text)
        if not rows:
            raise BrokenCatalogue(f"has no valid row ({rows.first_flaw})" if rows.skipped else "has no rows")
        return rows


def is_remote(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def fetch_edition(source: str, provider: str, *, known_version: str = "") -> Edition | None:
    """None: a server still has `known_version`. Raises `BrokenCatalogue`."""
    if is_remote(source):
        return _fetch_remote(source, provider, known_version)
    if source.lower().startswith("file:"):
        source = unquote(re.sub(r"^file:(//(localhost)?)?", "", source, flags=re.IGNORECASE))
    elif "://" in source:
        raise BrokenCatalogue("has an address that is no path, nor an http, https or file URL")
    try:
        return _fetch_local(Path(source).expanduser(), provider)
    except OSError as error:
        raise BrokenCatalogue(f"cannot be read at {error.filename or source}: {error.strerror}") from None
    except (RuntimeError, ValueError):
        raise BrokenCatalogue(f"cannot be read at {source!r}, which is no valid path") from None


def _fetch_remote(source: str, provider: str, known_version: str) -> Edition | None:
    try:
        base = urlsplit(source)
        _ = base.port
    except ValueError:
        raise BrokenCatalogue("has a URL that is not valid") from None
    if base.path.lower().endswith((".csv", ".zip")):
        return Edition(_text_of(_download(base), base.path, provider))
    folder = f"{base.path.rstrip('/')}/{provider}"
    version = _read_version(_download(base._replace(path=f"{folder}/version")))
    if version == known_version:
        return None
    archive = _download(base._replace(path=f"{folder}/{version}/catalog.zip"))
    return Edition(_text_of(archive, "catalog.zip", provider), version)


def _fetch_local(path: Path, provider: str) -> Edition:
    version = ""
    if (path / provider / "version").exists():
        version = _read_version(_read(path / provider / "version"))
        path = path / provider / version / "catalog.zip"
    elif path.is_dir():
        files = {file.name.lower(): file for file in path.iterdir()}
        names = [name for name in (f"{provider}.csv", f"{provider}.zip", "catalog.zip") if name in files]
        if not names:
            raise BrokenCatalogue(f"has neither {provider}/version nor {provider}.csv in {path}")
        path = files[names[0]]
    return Edition(_text_of(_read(path), path.name, provider), version)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return _within_limit(file.read(MAX_BYTES + 1))


def _download(url: SplitResult) -> bytes:
    public = url._replace(netloc=url.netloc.rpartition("@")[2])
    request = urllib.request.Request(public.geturl())
    if url.username is not None:
        login = base64.b64encode(f"{unquote(url.username)}:{unquote(url.password or '')}".encode())
        request.add_unredirected_header("Authorization", f"Basic {login.decode()}")
    try:
        with urllib.request.urlopen(request, timeout=SILENCE_SECONDS) as response:
            return _read_body(response)
    except urllib.error.HTTPError as error:
        cause = f"the server answered {error.code}"
        error.close()
    except OSError as error:
        cause = str(getattr(error, "reason", None) or error)
    except (http.client.HTTPException, ValueError) as error:
        cause = type(error).__name__  # Its text may quote the query, which may hold a key.
    raise BrokenCatalogue(f"cannot be fetched from {public._replace(query='').geturl()}: {cause}")


def _read_body(response: http.client.HTTPResponse) -> bytes:
    body, deadline = io.BytesIO(), time.monotonic() + DOWNLOAD_SECONDS
    while body.tell() <= MAX_BYTES and (piece := response.read1(2**20)):
        body.write(piece)
        if time.monotonic() > deadline:
            raise TimeoutError(f"it takes over {DOWNLOAD_SECONDS} s")
    whole = _within_limit(body.getvalue())
    if response.length:
        raise ConnectionError("the download broke off")
    return whole


def _read_version(data: bytes) -> str:
    version = _decode(data).strip()
    if not _VERSION.fullmatch(version):
        raise BrokenCatalogue("has a `version` file that is not one line such as 20260818-42")
    return version


def _text_of(data: bytes, file_name: str, provider: str) -> str:
    path = PurePosixPath(file_name.lower())
    if path.suffix == ".zip":
        return _decode(_unzip(data, f"{provider}.csv"))
    if path.stem != provider and path.stem in list(BackendType):
        raise BrokenCatalogue(f"is the one file {path.name}. Name a folder that holds {provider}.csv too")
    return _decode(data)


def _unzip(data: bytes, wanted: str) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                if PurePosixPath(name.lower()).name == wanted:
                    with archive.open(name) as file:
                        return _within_limit(file.read(MAX_BYTES + 1))
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise BrokenCatalogue(f"has a zip file that cannot be unpacked: {error}") from None
    raise BrokenCatalogue(f"has a zip file without {wanted}")


def _decode(data: bytes) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")  # It spoils only its row.


def _within_limit(data: bytes) -> bytes:
    if len(data) > MAX_BYTES:
        raise BrokenCatalogue(f"has a file over the limit of {MAX_BYTES // 2**20} MiB")
    return data
