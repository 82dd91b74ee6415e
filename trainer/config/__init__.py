"""The config. All the facts of a key stand on its field, so adding a key changes only the file of its section.

`facts.py` says what a field can state. The files `model`, `data`, `rollout`, `reward`, `training` and `commands` hold
the sections, and `root.py` puts them together. Importing this package loads neither torch nor Hydra.
"""

# ruff: noqa: F401, I001
from trainer.config.checks import check_config, check_files, check_value, typed_config
from trainer.config.checks import input_paths, is_hub_id, unknown_key
from trainer.config.commands import CheckpointConfig, ContestConfig, DiagnoseConfig, HubConfig, SFTConfig, WandbConfig
from trainer.config.data import IN_MEMORY, DataConfig, EvalConfig, PromptConfig, SourceConfig, StageConfig
from trainer.config.facts import LAUNCH, RESUME, SEEDS
from trainer.config.model import AdapterConfig, HardwareConfig, ModelConfig, TeacherConfig
from trainer.config.model import CHATML_TOOLS, PAGED_CANNOT_SHARD
from trainer.config.root import MATHS_SYSTEM, Config
from trainer.config.table import CHOICES, KEYS, is_open, is_path, is_text, keys_help, schema
from trainer.config.table import comparison_facts, defaults_of, free_keys
from trainer.config.text import literal, override, quoted, suggest
from trainer.config.training import DIMUON_NEEDS_LORA
from trainer.config.training import KLConfig
from trainer.config.training import OptimConfig
from trainer.config.reward import RewardConfig
from trainer.config.rollout import RolloutConfig
from trainer.config.training import TrainConfig
from trainer.config.unread import warn_of_unread, why_unread
