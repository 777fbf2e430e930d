"""Every key of a recipe, as the arguments of a parser. The help and the reference page come from these."""

from dataclasses import dataclass

from jsonargparse import ArgumentParser, set_parsing_settings

from rlhf.config import SharedConfig
from rlhf.data.source import DataSource
from rlhf.evaluation.config import MethodsConfig
from rlhf.recipe.sections import COMPARE, CONFIGS, RUN_WIDE
from rlhf.rewards.config import Reward
from rlhf.stages import POLICIES

DEFAULT_DATA = {"dpo": " Default: the reward stage's.", "ppo": " Default: the prompts of SFT and the reward stage."}


@dataclass(frozen=True)
class DataKeys(DataSource):
    """Some of a data source's keys: an override may set one without repeating the path."""

    path: str | list[str] = ""


Source = str | list[str] | DataKeys | None


def add_recipe_arguments(parser: ArgumentParser) -> ArgumentParser:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    add = parser.add_argument
    add("--model", type=str, help="The model to start from: a Hub name or a folder.")
    add("--output", type=str, help="The run's folder. Default: runs/<the recipe's name> in the working folder.")
    parser.add_class_arguments(SharedConfig)
    for name, config in CONFIGS.items():
        parser.add_class_arguments(config, name, skip=set(RUN_WIDE))
        default = DEFAULT_DATA.get(name, "")
        add(f"--{name}.data", type=Source, help=f"A file, a list of files or a Hub data set.{default}")
        add(f"--{name}.eval_data", type=Source, help="What the stage is evaluated on. Default: the run's test split.")
    add("--reward.model", type=str | None, help="Another backbone. Default: the SFT model.")
    add("--reward.members", type=int, help="Reward models to train, from successive seeds, as an ensemble. Default: 1.")
    for name in POLICIES:
        add(f"--{name}.init", type=str | None, help="Where the policy starts. Default: the SFT model.")
        add(f"--{name}.reference", type=str | None, help="What the KL is measured from. Default: the SFT model.")
        add(f"--{name}.judge", type=str | Reward | None, help="A second opinion, which is never trained against.")
    add("--ppo.rewards", type=list[str | Reward] | None, help="Scorers to add up. Default: this run's reward model.")
    add("--ppo.pretrain_data", type=Source, help="Plain text or demonstrations that each step also imitates.")
    parser.add_class_arguments(MethodsConfig, COMPARE)
    add("--compare.data", type=Source, help="Prompts, less those that were trained on. Default: PPO's, or else DPO's.")
    add("--compare.judge", type=str | Reward | None, help="Default: PPO's judge, or DPO's, or else the reward.")
    return parser
