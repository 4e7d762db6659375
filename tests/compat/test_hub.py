import functools
import hashlib
import http.server
import threading
import zipfile

import pytest

import flowcompat as flow
from flowcompat import hub

HUBCONF = "def ones(n):\n    'Some ones.'\n    import torch\n    return torch.ones(n)\n"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder, and the address at which it is served."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    folder = tmp_path / "site"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(hub, "_GITHUB", f"http://127.0.0.1:{server.server_port}")
        yield folder, hub._GITHUB
        server.shutdown()


def test_weights_are_checked_and_cached(site, tmp_path):
    folder, address = site
    flow.save({"w": flow.ones(2)}, folder / "saved")
    name = f"net-{hashlib.sha256((folder / 'saved').read_bytes()).hexdigest()[:8]}.pth"
    (folder / "saved").rename(folder / name)
    with pytest.raises(RuntimeError, match="invalid hash value"):
        hub.load_state_dict_from_url(f"{address}/{name}", check_hash=True, file_name="net-0000.pth")
    for _ in range(2):
        assert hub.load_state_dict_from_url(f"{address}/{name}", check_hash=True)["w"].tolist() == [1, 1]
        (folder / name).unlink(missing_ok=True)
    assert [path.name for path in (tmp_path / "home/hub/checkpoints").iterdir()] == [name]


def test_a_repository_runs_only_once_trusted(site, monkeypatch):
    archive = site[0] / "someone/models/archive/refs/heads/master.zip"
    archive.parent.mkdir(parents=True)
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("models-master/hubconf.py", HUBCONF)
    monkeypatch.setattr("builtins.input", lambda question: "")
    with pytest.raises(RuntimeError, match="Untrusted"):
        hub.list("someone/models")
    assert hub.list("someone/models", trust_repo=True) == ["ones"]
    assert hub.help("someone/models", "ones", force_reload=True) == "Some ones."
    assert type(hub.load("someone/models", "ones", 3)) is flow.Tensor
    with pytest.raises(ValueError, match="Cannot find v9"):
        hub.list("someone/models:v9")
    with pytest.raises(ValueError, match="owner/name"):
        hub.list("no slash")


def test_local_repository(tmp_path):
    (tmp_path / "hubconf.py").write_text(HUBCONF)
    assert hub.load(tmp_path, "ones", source="local", n=2).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="Cannot find callable"):
        hub.load(tmp_path, "twos", source="local")
