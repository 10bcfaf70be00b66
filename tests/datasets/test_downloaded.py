import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pooch
import pytest

import nnlab
from nnlab.datasets import downloaded

IMAGES = gzip.compress(struct.pack(">4B3I", 0, 0, 8, 3, 2, 1, 2) + bytes([0, 255, 51, 0]))
LABELS = gzip.compress(struct.pack(">4BI", 0, 0, 8, 1, 2) + bytes([7, 3]))


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The folder behind a loopback server that stands in for the real source."""
    folder, contents = tmp_path / "served" / "mnist", [IMAGES, LABELS] * 2
    folder.mkdir(parents=True)
    for name, content in zip(downloaded.FILES, contents, strict=True):
        (folder / name).write_bytes(content)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        sums = tuple(hashlib.sha256(content).hexdigest() for content in contents)
        monkeypatch.setattr(downloaded, "MNIST", downloaded.MNIST._replace(url=url, sha256=sums))
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.delenv("NNLAB_DATA", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_download_then_cache(served):
    for _ in range(2):
        x, y = nnlab.datasets.mnist().test
        np.testing.assert_array_equal(x, np.float32([[0, 1], [0.2, 0]]))
        assert y.tolist() == [7, 3]
        for path in served.iterdir():
            path.unlink()


def test_the_users_folder_comes_first(served, monkeypatch, tmp_path):
    monkeypatch.setenv("NNLAB_DATA", str(served.parent))
    (served / downloaded.FILES[1]).unlink()
    (served / downloaded.FILES[1]).with_suffix("").write_bytes(gzip.decompress(LABELS))
    assert nnlab.datasets.mnist().train[1].tolist() == [7, 3]
    assert not (tmp_path / "cache").exists()
    (served / downloaded.FILES[0]).write_bytes(IMAGES[:-9])
    with pytest.raises(ValueError, match="damaged"):
        nnlab.datasets.mnist()


def test_a_failed_download_says_what_to_put_where(served, tmp_path):
    (served / downloaded.FILES[0]).write_bytes(LABELS)
    with pytest.raises(OSError, match="checksum"):
        nnlab.datasets.mnist()
    assert not list((tmp_path / "cache" / "mnist").iterdir())
    (served / downloaded.FILES[0]).unlink()
    with pytest.raises(OSError, match=r"t10k-labels-idx1-ubyte\.gz.*cache.*NNLAB_DATA/mnist"):
        nnlab.datasets.mnist()


def test_the_real_files(mnist):
    assert (mnist.train[0].shape, mnist.test[0].shape) == ((60_000, 784), (10_000, 784))
    assert mnist.train[1][:5].tolist() == [5, 0, 4, 1, 9]
    assert mnist.train[0].mean() == pytest.approx(0.1307, abs=1e-4)
