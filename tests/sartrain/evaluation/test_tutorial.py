import re
import shlex
from functools import partial
from pathlib import Path

from sarprep.datasets import demo
from tests.sarprep.support import invoke_cli as invoke_sarprep
from tests.sartrain.evaluation.support import invoke_cli as invoke_sartrain
from tests.support import ROOT

COMMANDS = {"sarprep": invoke_sarprep, "sartrain": invoke_sartrain}


def test_tutorial_commands_write_the_files_that_it_names(monkeypatch):
    """The commands run as written, but on a smaller dataset and with one training step."""
    monkeypatch.setattr(demo, "write_demo_dataset", partial(demo.write_demo_dataset, image_count=26))
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    outputs = []
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).splitlines():
        command, *arguments = shlex.split(
            re.sub(r"--epochs \d+", "--set steps=1 --set crop=96 --set chips=2 --batch-size 2", line)
        )
        outputs.append(COMMANDS[command](*arguments))
    paths = set(re.findall(r"[\w/-]+\.(?:html|csv|pdf)\b", page))
    assert len(paths) >= 6 and all(Path(path).stat().st_size for path in paths)
    text = "".join(outputs)
    assert all(term in text for term in ("AP50 cost", "ΔAP", "baseline", "BDAM", r"\begin{tabular}"))
