import bz2
import gzip
import lzma
import os
import tarfile

import pytest

from neonish.data import archives
from neonish.data.archives import unpacked
from tests.data.samples import tar_of

TAR = gzip.decompress(tar_of({"a": b"first", "b": b"second"}))


def flipped(content, position):
    changed = bytearray(content)
    changed[position] ^= 1
    return changed


def written(path, content=TAR):
    path.write_bytes(content)
    return path


def end_of_process():
    while archives._in_use:
        os.close(archives._in_use.popitem()[1])


@pytest.mark.parametrize("suffix, module", [("gz", gzip), ("xz", lzma), ("bz2", bz2)])
def test_every_compression(tmp_path, suffix, module):
    folder = unpacked(written(tmp_path / f"set.tar.{suffix}", module.compress(TAR)))
    assert (folder / "b").read_bytes() == b"second"


@pytest.mark.parametrize(
    "name, content",
    [
        ("content.tar.gz", gzip.compress(TAR, 0).replace(b"second", b"secant")),
        ("cut.tar.gz", gzip.compress(TAR)[:-4]),
        ("cut.tar.xz", lzma.compress(TAR)[:-4]),
        ("header.tar", flipped(TAR, 1024)),
        ("cut.tar", TAR[:1024]),
        ("joined.tar", TAR + TAR),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_archive_is_refused(tmp_path, isolated, name, content):
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        unpacked(written(tmp_path / name, content))
    assert not os.listdir(isolated / "unpacked")


def test_a_hard_link_is_a_copy(tmp_path):
    os.link(written(tmp_path / "a", b"text"), tmp_path / "b")
    with tarfile.open(tmp_path / "set.tar", "w") as tar:
        for name in "ab":
            tar.add(tmp_path / name, f"set/{name}")
    assert (unpacked(tmp_path / "set.tar") / "set/b").read_bytes() == b"text"


def test_only_the_owner_can_enter_the_cache(tmp_path, isolated):
    (isolated / "unpacked").mkdir(0o755)
    folder = unpacked(written(tmp_path / "set.tar"))
    assert [path.stat().st_mode & 0o777 for path in (folder, folder.parent)] == [0o700] * 2


def test_copies_that_are_no_longer_needed_are_deleted(tmp_path, isolated):
    names = "kept", "changed", "gone", "unused"
    copies = {name: unpacked(written(tmp_path / f"{name}.tar")) for name in names}
    written(tmp_path / "changed.tar", TAR + bytes(512))
    (tmp_path / "gone.tar").unlink()
    os.utime(copies["unused"] / archives._ORIGIN, (0, 0))
    unpacked(tmp_path / "kept.tar")
    assert all(copy.is_dir() for copy in copies.values()), "this process may still read them"
    end_of_process()
    unpacked(tmp_path / "kept.tar")
    assert list((isolated / "unpacked").iterdir()) == [copies["kept"]]
