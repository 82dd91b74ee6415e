"""`rewards.model`: a sequence classifier with one output scores each completion, as in TRL's GRPOTrainer."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from rewards.errors import UserError
from trainer.collect.judge import as_text
from trainer.config import Config, RewardConfig
from trainer.model.files import PICKLES, SAFETENSORS, SMALL_FILES, Source, fetch_weights, locate
from trainer.model.tokenizer import TOKENIZER_FILES
from trainer.system.disk import file_sha256
from trainer.system.downloads import one_line

log = logging.getLogger(__name__)

BATCH_TOKENS = 16384  # A forward pass takes at most this many tokens with their padding, or else one completion.


class RewardModel:
    def __init__(self, config: Config, device: torch.device) -> None:
        """Check the model's small files. `start` loads its weights."""
        self.name, self.device, self.is_chat = config.reward.model, device, config.prompt.style == "chat"
        self.source = source = _locate(config.reward)
        if not (source.folder / "config.json").is_file():
            raise UserError(f"reward.model={self.name} holds no config.json; name a whole model, and not an adapter")
        if not any((source.folder / name).is_file() for name in (*TOKENIZER_FILES, "vocab.txt")):
            raise UserError(f"reward.model={self.name} holds no tokenizer; save one there with save_pretrained")
        if not source.revision and not any(any(source.folder.glob(files)) for files in (*SAFETENSORS, *PICKLES)):
            raise UserError(f"reward.model={self.name} holds no weights; save the model again")
        with _loading(config.reward.model):
            self.config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
            self.tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
        kind = (self.config.architectures or ["model of no stated class"])[0]
        if not kind.endswith("ForSequenceClassification") or self.config.num_labels != 1:
            fault = f"has {self.config.num_labels} labels" if "ForSequenceClassification" in kind else f"is a {kind}"
            raise UserError(f"reward.model={self.name} {fault}; name a sequence classifier with one label")
        if self.tokenizer.pad_token_id is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        text = self.config.get_text_config()
        text.pad_token_id, text.use_cache = self.tokenizer.pad_token_id, False  # It scores the last token but padding.
        self.positions = getattr(text, "max_position_embeddings", None)
        if self.positions and "roberta" in text.model_type:  # Its positions begin after the id of padding.
            self.positions -= text.pad_token_id + 1
        # An encoder scores its first token, which only the tokenizer adds. TRL leaves that token out.
        self.adds_tokens = self.tokenizer.cls_token is not None and not self.tokenizer.chat_template
        if self.positions and self.positions <= (longest := _longest_completion(config)):
            raise UserError(
                f"reward.model={self.name} has {self.positions} positions, but a completion alone may take {longest} "
                "tokens; lower max_new_tokens"
            )

    def start(self, resources: ExitStack) -> None:
        log.info("Loading the reward model %s", self.name)
        dtype = "auto" if self.device.type == "cuda" else torch.float32
        with _loading(self.name):
            fetch_weights(self.source)
            model, report = AutoModelForSequenceClassification.from_pretrained(
                self.source.folder, config=self.config, dtype=dtype, output_loading_info=True, trust_remote_code=False
            )
        if missing := report["missing_keys"]:  # transformers would fill these with random numbers.
            raise UserError(f"reward.model={self.name} lacks the weights {min(missing)}; name a trained reward model")
        self.model = model.to(self.device).eval()
        resources.callback(delattr, self, "model")

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        """Score each distinct text once, among those of its own prompt, so that no rounding depends on the ranks."""
        texts = [self._text(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        groups: dict[str, dict[str, float]] = defaultdict(dict)
        for prompt, text in zip(prompts, texts, strict=True):
            groups[repr(prompt)][text] = 0.0
        for group in groups.values():
            group.update(zip(list(group), self._score(list(group)), strict=True))
        return [groups[repr(prompt)][text] for prompt, text in zip(prompts, texts, strict=True)]

    def _text(self, prompt: Any, completion: Any) -> str:
        """Under `prompt=chat` the policy was asked in a conversation, even if the problem is a plain text."""
        if isinstance(prompt, str):
            if not (self.is_chat and self.tokenizer.chat_template):
                return prompt + completion
            prompt, completion = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": completion}]
        if not self.tokenizer.chat_template:
            return as_text(prompt + completion)
        return self.tokenizer.apply_chat_template(prompt + completion, tokenize=False)

    @torch.inference_mode()
    def _score(self, texts: list[str]) -> list[float]:
        longest = max(map(len, self.tokenizer(texts, add_special_tokens=self.adds_tokens)["input_ids"]))
        if self.positions and longest > self.positions:
            raise UserError(f"{longest} tokens exceed the {self.positions} of reward.model; lower max_new_tokens")
        size, scores = max(BATCH_TOKENS // longest, 1), []
        for start in range(0, len(texts), size):
            padding = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
            inputs = self.tokenizer(texts[start : start + size], add_special_tokens=self.adds_tokens, **padding)
            scores += self.model(**inputs.to(self.device)).logits[:, 0].tolist()
        return scores


def reward_model_identity(config: RewardConfig) -> str:
    """Return a text that changes with the model's scores: its commit, or a hash of its weights and small files."""
    source = _locate(config)
    small = sorted({file for files in SMALL_FILES for file in source.folder.glob(files) if file.is_file()})
    return (
        source.revision or hashlib.sha256("".join([source.identity(), *map(file_sha256, small)]).encode()).hexdigest()
    )


def _longest_completion(config: Config) -> int:
    if config.command in ("evaluate", "sft"):
        return config.eval.max_new_tokens
    stages = [stage.max_new_tokens or config.rollout.max_new_tokens for stage in config.curriculum.stages]
    return max(stages, default=config.rollout.max_new_tokens)


def _locate(config: RewardConfig) -> Source:
    with _loading(config.model):
        return locate(str(config.model), config.revision)


@contextmanager
def _loading(name: str | None) -> Iterator[None]:
    """Make the errors of the loaders, which know only the policy's keys, name the reward model's."""
    try:
        yield
    except UserError as error:
        message = str(error).replace("model.name=", "reward.model=").replace("model.revision", "reward.revision")
        raise UserError(message) from error
    except Exception as error:  # tokenizers and safetensors raise bare Exceptions for a damaged file.
        raise UserError(f"reward.model={name} did not load ({one_line(error)}); check its files") from error
