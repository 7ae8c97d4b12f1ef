"""Atomic writes of files and folders, and checks of paths that say why one is unusable."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import re
import secrets
import shutil
import stat
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

_TEMPORARY = re.compile(r"\..*\.[0-9a-f]{16}\.(tmp|old)", re.DOTALL)
_NAME_CHARACTERS = 48  # of up to 4 bytes each, so that a temporary name stays within 255


def exists(path: Path) -> bool:
    """Unlike ``Path.exists``, it raises for a loop of links, a broken link or a closed folder."""
    try:
        path.stat()
    except FileNotFoundError:
        if path.is_symlink():
            cause = f"It is a link to {str(path.readlink())!r}, which does not exist"
            raise FileNotFoundError(errno.ENOENT, cause, str(path)) from None
        return False
    return True


def is_file(path: Path) -> bool:
    return exists(path) and path.is_file()


def real(path: Path) -> Path:
    """``Path.resolve``, which before Python 3.13 raises RuntimeError for a loop of links."""
    return Path(os.path.realpath(path))


def contents(folder: Path) -> list[Path]:
    """The folder's entries, except our temporary ones and a new file system's lost+found."""
    paths = sorted(folder.iterdir()) if exists(folder) else []
    return [p for p in paths if p.name != "lost+found" and not _TEMPORARY.fullmatch(p.name)]


def _temporary(folder: Path, name: str) -> Path:
    return folder / f".{name[:_NAME_CHARACTERS]}.{secrets.token_hex(8)}.tmp"


@contextlib.contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    """The error names the folder, and not a temporary name that the user never gave."""
    try:
        yield
    except OSError as error:
        raise type(error)(
            error.errno, f"Cannot write in {str(folder)!r}: {error.strerror}"
        ) from None


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """A temporary file that takes the place of ``path`` once it is whole and on the disk."""
    place = real(path)
    temporary = _temporary(place.parent, place.name)
    try:
        with _writing_in(place.parent):
            temporary.touch(exist_ok=False)
        mode = stat.S_IMODE((place if exists(place) else temporary).stat().st_mode)
        yield temporary
        _sync(temporary)
        temporary.chmod(mode)
        temporary.replace(place)
    finally:
        with contextlib.suppress(OSError):  # it must not hide the cause
            temporary.unlink()


@contextlib.contextmanager
def adding_files(folder: Path) -> Iterator[Path]:
    """A hidden folder whose files move into ``folder`` once all are whole. Other files stay.

    Each replaces the file of its name in one step, so several processes may write at once.
    """
    is_new, draft = not exists(folder), _temporary(folder, folder.name)
    try:
        with _writing_in(folder):
            draft.mkdir(parents=True)
        yield draft
        for path in contents(draft):
            path.replace(folder / path.name)
        is_new = False
    finally:
        _remove(draft)
        if is_new:
            with contextlib.suppress(OSError):  # another process has written to it
                folder.rmdir()


def _rename_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """If one rename fails or is interrupted, the earlier ones are undone."""
    started = []
    try:
        for source, target in moves:
            started.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(started):
            if not os.path.lexists(source):
                target.rename(source)
        raise


def _remove(folder: Path) -> None:
    try:
        shutil.rmtree(folder, ignore_errors=True)
    finally:  # once more, to learn the cause, or because a signal cut the first attempt short
        try:
            if os.path.lexists(folder):
                shutil.rmtree(folder)
        except OSError as error:
            warnings.warn(f"Could not delete {str(folder)!r}: {error}.", stacklevel=1)


def _move_into_place(draft: Path, place: Path, last: str) -> None:
    old = draft.with_suffix(".old")
    if draft.parent == place:
        leaving = sorted(contents(place), key=lambda path: path.name != last)
        arriving = sorted(contents(draft), key=lambda path: path.name == last)
        moves = [(path, old / path.name) for path in leaving]
        moves += [(path, place / path.name) for path in arriving]
        old.mkdir()
    else:
        moves = [(place, old)] * exists(place) + [(draft, place)]
    try:
        _rename_all(moves)
    finally:
        if all(os.path.lexists(source) for source, _ in moves) or exists(place / last):
            _remove(old)


@contextlib.contextmanager
def replacing_folder(folder: Path, last: str) -> Iterator[Path]:
    """A hidden folder whose files become those of ``folder`` if the block succeeds.

    Entering proves that the folder can be written. One that has files is exchanged in a single
    step. One that is empty, a mount point or in a read-only parent is filled where it stands.
    The file named ``last`` then leaves first and arrives last, so it marks a whole folder.
    """
    place = real(folder)
    inside, beside = _temporary(place, place.name), _temporary(place.parent, place.name)
    draft = inside if exists(place) else beside
    pattern = f".{glob.escape(place.name[:_NAME_CHARACTERS])}.*"
    for other in *place.glob(pattern), *place.parent.glob(pattern):
        if _TEMPORARY.fullmatch(other.name):
            warnings.warn(
                f"{str(other)!r} is from another run. If that has ended, delete it.", stacklevel=1
            )
    try:
        with _writing_in(draft.parent):
            draft.mkdir()
        file_mode = draft.stat().st_mode & 0o666
        if contents(place):
            with contextlib.suppress(OSError):  # the only sure test for a mount point
                draft = draft.rename(beside)
                shutil.copystat(place, draft)
                owner = place.stat()
                shutil.chown(draft, owner.st_uid, owner.st_gid)
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            path.chmod(file_mode)  # safetensors ignores the umask
            _sync(path)
        _move_into_place(draft, place, last)
    finally:
        _remove(inside)
        _remove(beside)
