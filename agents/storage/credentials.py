"""Keeping credentials out of what is stored or sent. They are known by their names, their places or their looks."""

import os
import re
from collections.abc import Sequence
from typing import Any

HIDDEN = "<hidden>"
_FLAG = re.compile(r"(?i)(token|secret|passw(or)?d|passphrase|credentials?|auth(orization)?|(api|[-_.])key)$")
# Among an env's options, `obs_key` and `pad_token` are none, and hiding one would make the user repeat it.
_PLAIN_KEY = r"(?<!api)(?<!access)(?<!secret)(?<!private)(?<!license)(?<!auth)[-_.]key$"
_PLAIN_OPTION = re.compile(rf"(?i){_PLAIN_KEY}|(pad|[be]os|unk|sep|cls|mask|start|end|stop)_token$")
_IN_JSON = re.compile(r"""(?<=["'])([\w-]+)(["']\s*:\s*["'])((?:\\.|[^"'])*)""")
_IN_URL = re.compile(r"(?i)(?<=://)[^/@\s]+(?=@)|(?<=[?&])[\w-]*(token|key|sig|signature|secret|password)=[^&\s]+")
_RANDOM_WORD = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{24,}")
_SHORTEST = 8  # of a variable's value that is looked for elsewhere


def without_credentials(value: Any, name: str = "") -> Any:
    """Plain data, in which text is hidden if it has a name such as `api_key`, or is the login of a URL."""
    if isinstance(value, dict):
        return {key: without_credentials(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [without_credentials(item, name) for item in value]
    if not isinstance(value, str):
        return value
    return HIDDEN if value and _FLAG.search(name) and not _PLAIN_OPTION.search(name) else _IN_URL.sub(HIDDEN, value)


def safe_command(words: Sequence[str]) -> list[str]:
    """A script's flags may mean anything, so this hides more: each such as `--token`, and long random words."""
    secrets = [value for name, value in os.environ.items() if _FLAG.search(name) and len(value) >= _SHORTEST]
    safe = []
    for before, word in zip(["", *words], words, strict=False):
        if before.startswith("-") and "=" not in before and _FLAG.search(before):
            word = HIDDEN
        if name := next((one for one in re.finditer("=", word) if _FLAG.search(word[: one.start()])), None):
            word = word[: name.end()] + HIDDEN
        word = _IN_JSON.sub(lambda pair: pair[1] + pair[2] + without_credentials(pair[3], pair[1]), word)
        for secret in secrets:
            word = word.replace(secret, HIDDEN)
        safe.append(_RANDOM_WORD.sub(HIDDEN, _IN_URL.sub(HIDDEN, word)))
    return safe
