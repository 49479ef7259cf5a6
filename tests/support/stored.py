import json

from paths import TESTS

STORED = TESTS / "stored_runs"


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
