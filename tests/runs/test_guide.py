import re

from tests.conftest import ROOT


def test_the_guides_code_runs(mkl, tmp_path, monkeypatch, capsys):
    text = (ROOT / "docs" / "guide.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), {})
    assert float(re.search(r"([\d.]+)% wrong", capsys.readouterr().out)[1]) < 10
