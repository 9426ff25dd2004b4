"""Folders, local or behind a URI, and sets of files that change all at once or not at all."""

import json
import os
import uuid
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from pyarrow import fs

from rllib_ordinal.errors import OrdinalError

FORMAT_VERSION = 1


class Folder:
    """A place on a pyarrow file system. Local paths may be relative or start with `~`."""

    def __init__(self, path: Any, filesystem: fs.FileSystem | None = None) -> None:
        if hasattr(path, "filesystem"):  # a Folder, or one of Ray's checkpoints
            path, filesystem = path.path, path.filesystem
        path = os.fspath(path)
        if filesystem is None and "://" in path:
            try:
                filesystem, path = fs.FileSystem.from_uri(path)
            except (ValueError, OSError) as error:
                raise OrdinalError(f"Cannot open the URI: {error}") from error
        self.filesystem = filesystem or fs.LocalFileSystem()
        self.is_local = isinstance(self.filesystem, fs.LocalFileSystem)
        self.path = Path(path).expanduser().absolute().as_posix() if self.is_local else path
        self.path = self.path.rstrip("/") or "/"
        self.name = PurePosixPath(self.path).name

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.path}/{name}", self.filesystem)

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.filesystem.type_name}://{self.path}"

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
        target = f"{self.path}/{name}"
        if not self.is_local:  # an object store shows an object only once it is whole
            with self.filesystem.open_output_stream(target) as stream:
                stream.write(data)
            return
        partial = Path(f"{self.path}/.{name}.{uuid.uuid4().hex}.partial")
        try:
            partial.write_bytes(data)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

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


class Bundle:
    """Files listed in a JSON index.

    Each file is named after its checksum and the index is replaced last, so a save that is killed
    or runs out of space leaves the previous content whole, even in the same folder.
    """

    def __init__(self, folder: Folder, index_name: str) -> None:
        self.folder, self._index_name = folder, index_name
        self.index: dict[str, Any] = {}
        self.files: dict[str, dict[str, Any]] = {}
        self._written: list[str] = []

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

    def __enter__(self) -> "Bundle":
        """Starts a save, which `commit` ends. If it fails, what it wrote is removed."""
        self.folder.filesystem.create_dir(self.folder.path, recursive=True)
        self._before: set[str] = set()
        with suppress(OrdinalError):
            old = Bundle(self.folder, self._index_name).open()
            self._before = {entry["name"] for entry in old.files.values()}
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        names = {entry["name"] for entry in self.files.values()}
        for name in self._before - names if self.index else names - self._before:
            self.folder.remove(name)
        if isinstance(error, OSError):
            raise OrdinalError(
                f"Could not save to {self.folder}: {error}. Earlier checkpoints are untouched."
            ) from error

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

    def commit(self, details: Mapping[str, Any]) -> None:
        index = {"format_version": FORMAT_VERSION, **details, "files": self.files}
        self.folder.write(self._index_name, json.dumps(index, indent=1).encode())
        self.index = index

    def _damaged(self, why: str) -> OrdinalError:
        return OrdinalError(f"{self.folder} is damaged: {why}. Use an earlier checkpoint.")
