"""The `walkforward` command."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from trl_trading.commands._command import FROM_CONFIG, announce, command
from trl_trading.errors import UserError
from trl_trading.evaluation import Result
from trl_trading.evaluation.result import RESULT_FILES
from trl_trading.experiment import migrations
from trl_trading.experiment.build import is_strategy_name, make_algorithm, strategy_label
from trl_trading.experiment.compose import compose_node, for_candidates, overrides_of
from trl_trading.experiment.config import WALKFORWARD_KEYS, Config, Node, literal
from trl_trading.experiment.experiment import Experiment, Source, source_node
from trl_trading.experiment.key_sets import ALL, STRATEGY, check_keys
from trl_trading.experiment.overrides import CONFIG_DIR, key_of, value_of
from trl_trading.experiment.policy_folder import EARLIER_POLICIES
from trl_trading.experiment.result_folder import load_result
from trl_trading.experiment.run_folder import (
    FOLDS_FILE,
    WALKFORWARD_FILE,
    output_folder,
    saved_config,
)
from trl_trading.runs.walkforward import WalkForward, WalkForwardConfig, candidate_node


@command(ALL - {"data.valid_start"}, shell={"cfg": "--config"})
def walkforward(
    cfg: Source = None,
    *overrides: str,
    candidates: Sequence[str] | None = FROM_CONFIG,
    train_bars: int | None = FROM_CONFIG,
    valid_bars: int | None = FROM_CONFIG,
    test_bars: int | None = FROM_CONFIG,
    ensemble: str = FROM_CONFIG,
    gap: int = FROM_CONFIG,
    warm_start: bool = FROM_CONFIG,
    jobs: int = FROM_CONFIG,
    quiet: bool = False,
) -> Result:
    """Run a walk-forward test: retrain for each fold, and trade all folds in one account.

    It resumes the one in `out`, if there is one. The result has the `folder`.

    Args:
        cfg: a config, or a config.yaml or a run folder to start from; by default the defaults.
        candidates: the losses or strategies that each fold selects from.
        train_bars: the length of a rolling training window; by default all earlier bars.
        valid_bars: the length of a validation window; by default test_bars.
        test_bars: the length of a test window; by default a quarter of the test, at most a year.
        ensemble: trade the `best` candidate, which is the default, or their `average`.
        gap: the bars that are left out between windows; by default 5.
        warm_start: start each fold from the previous fold's networks.
        jobs: the number of processes that train the folds; by default 1.
        quiet: print nothing.

    Examples:
        walkforward data.path=prices.csv data.test_start=2018-01-01 test_bars=126 jobs=2
        walkforward 'candidates=[ppo,a2c,ddpg]' out=runs/ensemble
    """
    given = {k: v for k, v in locals().items() if k in WALKFORWARD_KEYS and v is not FROM_CONFIG}
    node = compose_node(source_node(cfg), for_candidates(overrides))
    settings = {key: node.pop(key) for key in WALKFORWARD_KEYS if key in node} | given
    experiment = Experiment(Config.of(literal(node)))
    config, names = experiment.config, settings.get("candidates")
    if isinstance(names, dict):  # a stored walk-forward has each candidate's whole node
        check_keys("walkforward --config", overrides, ALL - {"loss", "strategy"})
    elif names is not None:
        settings["candidates"] = nodes = _candidate_nodes(list(names), cfg, overrides)
        losses = (each for each in nodes.values() if "strategy" not in each)
        experiment = experiment.configured(loss=next(losses, config.loss))
    elif config.strategy:
        check_keys("walkforward strategy=", overrides, STRATEGY)
        settings["candidates"] = {strategy_label(config.strategy): candidate_node(config)}
    else:
        settings["candidates"] = {make_algorithm(config).name: candidate_node(config)}
    schedule, folder = WalkForwardConfig(**settings), Path(config.out or "").expanduser()
    if config.out is not None and (folder / WALKFORWARD_FILE).is_file():
        if (folder / "config.yaml").is_file():
            experiment = Experiment(migrations.repeated(experiment.config, saved_config(folder)))
        done = WalkForward(experiment, schedule, folder).run()
    else:
        written = ("folds", FOLDS_FILE, EARLIER_POLICIES, *RESULT_FILES)
        with output_folder(config, "walkforward", written) as folder:
            done = WalkForward(experiment, schedule, folder).run()
    if done is None:
        return load_result(folder)
    announce(done[1], folder)
    return done[0]


def _candidate_nodes(names: list[str], cfg: Source, overrides: Sequence[str]) -> dict[str, Node]:
    """Compose each candidate with the preset, and with the overrides of `loss` that it takes."""
    if not names or len({*names}) < len(names):
        raise UserError(
            "candidates should list different losses or strategies, as in 'candidates=[ppo,trend]'."
        )
    earlier = overrides_of(cfg) if isinstance(cfg, Mapping) else []
    words = [*earlier, *overrides]
    for key in "loss", "strategy":
        if value_of(words, key):
            raise UserError(f"candidates replaces {key}=. Drop it, or set candidates=null.")
    if own := [key for key in map(key_of, words) if key.startswith("strategy.")]:
        raise UserError(f"{own[0]} has no effect on candidates. Leave it out.")
    preset = [word for word in words if key_of(word) in ("preset", CONFIG_DIR, "hydra.searchpath")]
    typed = {word: key_of(word).split(".")[1] for word in words if key_of(word)[:5] == "loss."}
    if (stated := source_node(cfg)) is not None:
        known = compose_node(None, [*preset, *for_candidates(w for w in earlier if w in typed)])
        if stated["loss"] != known["loss"]:
            raise UserError(
                "The config's loss is not what its overrides give, so the candidates cannot take "
                "it over. Give the preset and each key of loss as overrides to tt.compose."
            )

    def node(name: str, *own: str) -> Node:
        if is_strategy_name(name):
            return {"strategy": compose_node(None, [*preset, f"strategy={name}"])["strategy"]}
        return compose_node(None, [*preset, f"loss={name}", *own])["loss"]

    plain = {name: node(name) for name in names}
    if unknown := set(typed.values()).difference(*plain.values()):
        key = min(unknown)
        raise UserError(f"None of the candidates has loss.{key}. Drop it, or add one that does.")
    taken = {name: [word for word, key in typed.items() if key in plain[name]] for name in names}
    return {name: node(name, *own) if own else plain[name] for name, own in taken.items()}
