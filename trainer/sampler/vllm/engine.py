"""Make every call into vLLM. The engine runs in this process, reads no checkpoint and has no tokenizer."""

import importlib.util
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from rewards.errors import UserError
from trainer.config import HardwareConfig
from trainer.model.adapters import lora_of
from trainer.model.policy import Policy
from trainer.sampler.protocol import Request
from trainer.sampler.vllm.draws import Draws
from trainer.sampler.vllm.limits import LORA_RANKS, MIXTURES
from trainer.sampler.vllm.process import contained, process_group_kept
from trainer.sampler.vllm.weights import (
    LOAD_FORMAT,
    Factors,
    config_folder,
    convolutions_unpacked,
    missing_factors,
    pack_experts,
    register_loader,
    replace_weights,
    under_first_names,
    unpack_products,
)
from trainer.system.downloads import one_line
from trainer.system.hardware import is_out_of_memory

log = logging.getLogger(__name__)

STEP_TOKENS = {"cpu": 2048, "cuda": 8192}  # One step of vLLM takes this many tokens, prefill included.
ADAPTER_ID = 1
SMALLER = "lower hardware.cache_gb or hardware.sample_rows"
LEFT_ASLEEP: list["Engine"] = []  # Engines that could not wake stay here, since collecting one would free its memory.


def engine_arguments(policy: Policy, config: HardwareConfig, ranks: int, length: int, cache: int) -> dict[str, Any]:
    device = policy.hardware.device.type
    arguments = {
        "dtype": str(policy.hardware.dtype).removeprefix("torch."),
        "load_format": LOAD_FORMAT,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # The model's own generation config is ignored.
        # With tensor parallelism 1, each rank of an external launcher is an engine that steps at its own pace.
        "distributed_executor_backend": "external_launcher" if ranks > 1 else "uni",
        "max_model_len": length,
        "max_num_seqs": config.sample_rows,
        "max_num_batched_tokens": max(STEP_TOKENS[device], config.sample_rows),
        "kv_cache_memory_bytes": cache,
        "gpu_memory_utilization": 0.01,  # Given a cache size, this is only the share that must be free at the start.
        "enable_sleep_mode": device == "cuda",
        "enforce_eager": not (device == "cuda" and config.cuda_graphs),
        "disable_log_stats": True,
    }
    if adapters := getattr(policy.model, "peft_config", None):
        rank = min(rank for rank in LORA_RANKS if rank >= adapters["default"].r)
        # vLLM would otherwise give an empty adapter to every other layer too, the experts included.
        targets = {name.rpartition(".")[2] for name, module in policy.base.named_modules() if lora_of(module)}
        arguments |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank}
        arguments["lora_target_modules"] = sorted(targets)
    if device == "cuda" and policy.base.config.model_type in MIXTURES:
        # vLLM's other kernels rearrange the experts' weights, which a load would undo.
        arguments["moe_backend"] = "triton"
    return arguments


class Engine:
    def __init__(self, policy: Policy, config: HardwareConfig, ranks: int, length: int, cache: int) -> None:
        """Every rank must call this. `length` is the longest sequence, and `cache` is in bytes."""
        self.device, self.shares_group = policy.hardware.device, ranks > 1
        self.adapter: Any = None
        self.asleep = False
        if self.device.type == "cuda":
            torch.cuda.synchronize()  # vLLM moves the process to a stream of its own.
        with contained(self.device):
            from vllm import EngineArgs, LLMEngine
            from vllm.distributed import cleanup_dist_env_and_memory

            register_loader(type(policy.base.base_model))
            arguments = engine_arguments(policy, config, ranks, length, cache)
            try:
                self.llm = LLMEngine.from_engine_args(
                    EngineArgs(model=config_folder(policy.base), logits_processors=[_hook()], **arguments)
                )
            except Exception as error:  # Its compilers and kernel libraries fail in many ways.
                with self._own_groups_only():
                    cleanup_dist_env_and_memory()
                remedy = "look into it with VLLM_LOGGING_LEVEL=INFO"
                if is_out_of_memory(error):
                    remedy = SMALLER
                elif "cache" in str(error):
                    remedy = "change hardware.cache_gb, or lower hardware.sample_rows or prompt.max_tokens"
                raise UserError(
                    f"vLLM did not start ({one_line(error)}); {remedy}, or set rollout.sampler=builtin"
                ) from error
        self.core = self.llm.engine_core.engine_core
        self.runner = self.llm.model_executor.driver_worker.model_runner
        self.model = self.runner.get_model()
        unpack_products(self.model)

    def sleep(self) -> int:
        """Free the cache, move the weights to the host, and return how many bytes that freed."""
        torch.cuda.empty_cache()
        before = torch.cuda.mem_get_info(self.device)[0]
        try:
            self.llm.sleep(level=1)  # Level 2 would save the copy, but may drop constants that no load restores.
        except AssertionError as error:
            # Only the worker knows that the memory is unmapped, so it must map it again before the engine closes.
            self.llm.model_executor.driver_worker.wake_up()
            raise UserError(
                f"vLLM could not sleep ({one_line(error)}), as happens when another process takes the GPU's memory; "
                "give the run a GPU of its own, or set rollout.sampler=builtin"
            ) from error
        self.asleep = True
        return torch.cuda.mem_get_info(self.device)[0] - before

    def wake(self) -> None:
        torch.cuda.empty_cache()  # vLLM maps its own memory, and cannot use what torch keeps from the update.
        try:
            self.llm.wake_up()
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            raise UserError(f"out of memory waking vLLM after the update; {SMALLER}") from error
        self.asleep = False

    def load(self, weights: Iterator[tuple[str, Tensor]], factors: Factors) -> str | None:
        """Replace all the weights and forget what the old ones computed. Say what went wrong, if anything."""
        with convolutions_unpacked(self.model):
            fault = replace_weights(self.model, weights)
        if self.device.type == "cpu":
            pack_experts(self.model)
        if factors:
            self._load_adapter(factors)
            fault = fault or missing_factors(self.model, factors)
        return fault if self.llm.reset_prefix_cache() else "its prefix cache could not be emptied"

    def _load_adapter(self, factors: Factors) -> None:
        """Put the adapter straight into vLLM's cache of adapters, because its public way reads one from a folder."""
        from vllm.lora.lora_model import LoRAModel
        from vllm.lora.peft_helper import PEFTHelper
        from vllm.lora.request import LoRARequest

        tensors = {
            f"base_model.model.{name}.lora_{letter}.weight": factor
            for name, pair in under_first_names(self.model, factors).items()
            for letter, factor in zip("AB", pair, strict=True)
        }
        rank = len(next(iter(tensors.values())))
        mapper = getattr(self.model, "hf_to_vllm_mapper", None)
        adapter = LoRAModel.from_lora_tensors(
            ADAPTER_ID,
            tensors,
            PEFTHelper(r=rank, lora_alpha=rank, target_modules=[*factors]),  # B is already scaled.
            device=str(self.device),
            weights_mapper=mapper and mapper.get_rename_mapper(),
        )
        manager = self.runner.lora_manager._adapter_manager
        manager.remove_adapter(ADAPTER_ID)
        manager.add_adapter(adapter)
        manager.activate_adapter(ADAPTER_ID)
        self.adapter = LoRARequest("policy", ADAPTER_ID, os.devnull)

    def add(self, name: str, request: Request, draws: Draws, seat: int) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = draws.sampling
        parameters = SamplingParams(
            temperature=0,  # Greedy decoding takes the one token that `Draws` allows.
            max_tokens=request.max_new_tokens,
            stop_token_ids=list(sampling.stop_ids),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.CUMULATIVE if sampling.ends else RequestOutputKind.FINAL_ONLY,
            extra_args={"draws": draws, "seat": seat},
            skip_clone=True,
        )
        prompt = {"type": "token", "prompt_token_ids": list(request.prompt)}
        self.llm.add_request(name, prompt, parameters, lora_request=self.adapter)

    def step(self) -> list[tuple[str, list[int], bool]]:
        """Return (name, ids so far, finished) for each request that ended or, with stop strings, for every one."""
        try:
            outputs = self.llm.step()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"out of memory sampling with vLLM; {SMALLER}") from error
        return [(output.request_id, output.outputs[0].token_ids, output.finished) for output in outputs]

    def abort(self, names: Sequence[str]) -> None:
        self.llm.abort_request(list(names))

    def settle(self) -> None:
        """Finish the step that vLLM runs ahead, so that no request holds any of the cache."""
        while self.core.batch_queue or self.core.scheduler.has_requests():
            self.llm.step()

    def close(self) -> None:
        if self.asleep:  # Closing a sleeping engine would unmap its memory a second time.
            try:
                self.wake()
            except UserError:
                log.warning("There is no memory to wake vLLM, so its engine stays open until the process ends")
                LEFT_ASLEEP.append(self)
                return
        with self._own_groups_only():
            self.llm.engine_core.shutdown()
        del self.llm, self.core, self.runner, self.model

    def _own_groups_only(self) -> AbstractContextManager[None]:
        return process_group_kept() if self.shares_group else nullcontext()


def _hook() -> str:
    """Choose vLLM's model runner, and return the import path of the logits processor that suits it."""
    from vllm.triton_utils import HAS_TRITON

    v2 = HAS_TRITON or importlib.util.find_spec("vllm.v1.worker.gpu_model_runner") is None
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(v2))
    return f"{__package__}.hook_v{2 if v2 else 1}:Hook"
