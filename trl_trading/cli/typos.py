"""Refusing a mistyped key before a command spends seconds on importing torch.

The command checks its keys itself. This only comes first with those that no config file has.
"""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path

from omegaconf import OmegaConf

from trl_trading.cli.usage import read_help
from trl_trading.experiment.compose import compose_node
from trl_trading.experiment.config import CONF, resolved
from trl_trading.experiment.key_sets import ALL, check_keys, topic_of
from trl_trading.experiment.overrides import CONFIG_DIR, key_of, protect, value_of

_OTHER_CONFIGS = {"--config", CONFIG_DIR, "hydra.searchpath", "account", "runs", "candidates"}


def refuse_typos(command: str, words: Sequence[str]) -> None:
    run = value_of(words, "run")
    stored = [Path(run, "config.yaml").expanduser()] if run else []
    if _OTHER_CONFIGS & set(map(key_of, words)) or not all(map(Path.is_file, stored)):
        return
    own = read_help(command).keys
    text = b"".join(file.read_bytes() for file in (*CONF.rglob("*.yaml"), *stored))
    known = {name.decode() for name in re.findall(rb"(\w+):", text)}
    for word in words:
        is_known = (key := key_of(word)).rpartition(".")[2] in known
        if (is_known and "." in key) or key in {*own, *ALL} or protect(word)[0] in "+~":
            continue
        if topic_of(key) in ALL:
            node = resolved(OmegaConf.load(stored[0])) if stored else None  # type: ignore[arg-type]
            compose_node(node, [each for each in words if topic_of(key_of(each)) in ALL])
        elif not is_known and difflib.get_close_matches(key, [*own, *ALL]):
            check_keys(command, [word], {*own, *ALL})
