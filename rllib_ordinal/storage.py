"""Folders, local or behind a URI, and sets of files that change all at once or not at all."""

import json
import os
import uuid
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

from pyarrow import fs

from rllib_ordinal.errors import OrdinalError

FORMAT_VERSION = 3


class Damaged(OrdinalError):
    """Stored files are missing, cut short or altered."""


class Folder:
    """A place on a pyarrow file system. Local paths may be relative or start with `~`."""

    def __init__(self, path: Any, filesystem: fs.FileSystem | None = None) -> None:
        self._uri: SplitResult | None = getattr(path, "_uri", None)
        if hasattr(path, "filesystem"):  # a Folder, or one of Ray's checkpoints
            path, filesystem = path.path, path.filesystem
        path = os.fspath(path)
        if filesystem is None and "://" in path:
            try:
                self._uri = _without_password(urlsplit(path))
                filesystem, path = fs.FileSystem.from_uri(path)
            except (ValueError, OSError) as error:
                raise OrdinalError(f"Cannot open the URI: {error}") from error
        self.filesystem = filesystem or fs.LocalFileSystem()
        self.is_local = isinstance(self.filesystem, fs.LocalFileSystem)
        self.path = Path(path).expanduser().absolute().as_posix() if self.is_local else path
        self.path = self.path.rstrip("/") or "/"
        self.name = PurePosixPath(self.path).name

    def __truediv__(self, name: str) -> "Folder":
        child = Folder(f"{self.path}/{name}", self.filesystem)
        if uri := self._uri:
            child._uri = uri._replace(path=f"{uri.path.rstrip('/')}/{quote(name, '/=,')}")
        return child

    def __str__(self) -> str:
        """What opens it again: a URI keeps its options, such as an endpoint, but no password."""
        if self.is_local:
            return self.path
        if not (uri := self._uri):
            return f"{self.filesystem.type_name}://{self.path}"
        return f"{uri.scheme}://{uri.netloc}{uri.path}{'?' * bool(uri.query)}{uri.query}"

    def __repr__(self) -> str:
        return f"Folder({str(self)!r})"

    def size(self, name: str) -> int | None:
        """The size of a file in the folder, or None if there is none."""
        return self.filesystem.get_file_info(f"{self.path}/{name}").size

    def children(self) -> list["Folder"]:
        """The subfolders, by name; none if the folder is missing."""
        if self.filesystem.get_file_info(self.path).type != fs.FileType.Directory:
            return []
        found = self.filesystem.get_file_info(fs.FileSelector(self.path))
        names = sorted(info.base_name for info in found if info.type == fs.FileType.Directory)
        return [self / name for name in names]

    def read(self, name: str) -> bytes:
        with self.filesystem.open_input_stream(f"{self.path}/{name}") as stream:
            return stream.read()

    def write(self, name: str, data: bytes) -> None:
        """Replaces a file in one step: a reader finds the old content or the new."""
        if self.is_local:
            return _write_together([(self, name, data)])
        # An object store shows an object only once it is whole.
        with self.filesystem.open_output_stream(f"{self.path}/{name}") as stream:
            stream.write(data)

    def share(self, source: "Folder", name: str) -> None:
        """Takes over a file of `source`: by a hard link, or a copy within the object store."""
        old, new = f"{source.path}/{name}", f"{self.path}/{name}"
        if self.is_local:
            os.link(old, new)
        else:
            self.filesystem.copy_file(old, new)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            self.filesystem.delete_file(f"{self.path}/{name}")


def _without_password(uri: SplitResult) -> SplitResult:
    return uri._replace(netloc=uri.netloc.rpartition("@")[2]) if uri.password else uri


def _write_together(files: Sequence[tuple[Folder, str, bytes]]) -> None:
    """Replaces all the files, in order, or on an error none."""
    with ExitStack() as undo:
        if files[0][0].is_local:  # all that takes space comes first: renaming takes none
            partials = [Path(f.path, f".{name}.{uuid.uuid4().hex}.partial") for f, name, _ in files]
            for partial, (_, _, data) in zip(partials, files, strict=True):
                undo.callback(partial.unlink, missing_ok=True)
                partial.write_bytes(data)
            for partial, (_, name, _) in zip(partials, files, strict=True):
                partial.replace(partial.with_name(name))
        else:
            for folder, name, data in files:
                old = None if folder.size(name) is None else folder.read(name)
                folder.write(name, data)
                if old is None:
                    undo.callback(folder.remove, name)
                else:
                    undo.callback(folder.write, name, old)
        undo.pop_all()


class Bundle:
    """Files listed in a JSON index.

    Each file is named after its checksum and the index is replaced last, so a save that is killed
    or runs out of space leaves the previous content whole, even in the same folder. A bundle that
    is saved `within` another changes only when that one does.
    """

    def __init__(self, folder: Folder, index_name: str, within: "Bundle | None" = None) -> None:
        self.folder, self._index_name, self._within = folder, index_name, within
        self.index: dict[str, Any] = {}
        self.files: dict[str, dict[str, Any]] = {}
        self._parts: list[Bundle] = []
        self._at_commit: list[tuple[Folder, str, bytes]] = []

    def exists(self) -> bool:
        return self.folder.size(self._index_name) is not None

    def open(self) -> "Bundle":
        """Reads the index, and checks that every file is there at its full size."""
        try:
            self.index = json.loads(self.folder.read(self._index_name))
            version, self.files = self.index["format_version"], self.index["files"]
            if version > FORMAT_VERSION:
                raise OrdinalError(
                    f"{self.folder} is in format {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade rllib_ordinal."
                )
            for entry in self.files.values():
                name = entry["name"]
                if "/" in name or self.folder.size(name) != entry["size"]:
                    raise self._damaged(f"{name} is missing or truncated")
        except OrdinalError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(f"{self._index_name} is missing or unreadable") from error
        return self

    def read(self, key: str) -> bytes:
        entry = self.files[key]
        data = self.folder.read(entry["name"])
        if zlib.crc32(data) != entry["crc32"]:
            raise self._damaged(f"{entry['name']} does not match its checksum")
        return data

    def verify(self) -> "Bundle":
        """Opens it, and reads every file against its checksum."""
        for key in self.open().files:
            self.read(key)
        return self

    def __enter__(self) -> "Bundle":
        """Starts a save, which `commit` ends. If it fails, what it wrote is removed."""
        self._before = self._listed()
        if self._within:
            self._within._parts.append(self)
        try:
            self.folder.filesystem.create_dir(self.folder.path, recursive=True)
        except OSError as error:
            raise self._unsaved(error) from error
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._within:
            return
        for part in (self, *self._parts):
            # An interrupt may have come just after an index was replaced.
            kept = part._names() if self.index else part._before | part._listed()
            for name in (part._before | part._names()) - kept:
                part.folder.remove(name)
        if isinstance(error, OSError):
            raise self._unsaved(error) from error

    def _names(self) -> set[str]:
        return {entry["name"] for entry in self.files.values()}

    def _listed(self) -> set[str]:
        """The files of what is stored now."""
        try:
            return Bundle(self.folder, self._index_name).open()._names()
        except OrdinalError:
            return set()

    def add(self, key: str, data: bytes) -> None:
        stem, _, suffix = key.rpartition(".")
        checksum = zlib.crc32(data)
        name = f"{stem}-{checksum:08x}.{suffix}"
        self.files[key] = {"name": name, "size": len(data), "crc32": checksum}
        self.folder.write(name, data)

    def share(self, source: "Bundle", key: str) -> bool:
        """Takes over an unchanged file of an earlier save, if that can still be done."""
        entry = source.files.get(key)
        if entry is None or not self.folder.filesystem.equals(source.folder.filesystem):
            return False
        try:
            if self.folder.size(entry["name"]) != entry["size"]:
                self.folder.share(source.folder, entry["name"])
        except OSError:  # deleted since, or on another disk
            return False
        self.files[key] = entry
        return True

    def add_named(self, name: str, data: bytes) -> None:
        """A file that must have this very name. It is replaced at the commit."""
        (self._within or self)._at_commit.append((self.folder, name, data))

    def commit(self, details: Mapping[str, Any]) -> None:
        index = {"format_version": FORMAT_VERSION, **details, "files": self.files}
        self.add_named(self._index_name, json.dumps(index, indent=1).encode())
        if not self._within:
            _write_together(self._at_commit)
            self._at_commit = []
        self.index = index

    def remove(self) -> None:
        """Deletes the index and the files that it lists."""
        for name in (self._index_name, *self._listed()):
            self.folder.remove(name)

    def _damaged(self, why: str) -> Damaged:
        return Damaged(f"{self.folder} is damaged: {why}. Use an earlier checkpoint.")

    def _unsaved(self, error: OSError) -> OrdinalError:
        return OrdinalError(
            f"Could not save to {self.folder}: {error}. Earlier checkpoints are untouched."
        )
