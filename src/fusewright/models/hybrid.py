"""The hybrid as transformers models. Importing this file registers them with the Auto classes."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    Cache,
    DynamicCache,
    GenerationMixin,
    PreTrainedModel,
)
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from fusewright.hf import activations
from fusewright.hf.attention.functions import is_context_parallel
from fusewright.hf.callers import GROUP
from fusewright.hf.fused_forward import FusedForward
from fusewright.hf.heads import HeadRecipe
from fusewright.hf.packing import split_rows
from fusewright.hf.recipe import OFFLOAD
from fusewright.models.config import KdaHybridConfig
from fusewright.models.feed_forward import Experts, Router, balance
from fusewright.models.layer import KdaHybridLayer, Reader
from fusewright.models.mixers import DeltaAttention
from fusewright.models.sequences import find_sequences
from fusewright.nn.norm import RMSNorm
from fusewright.ops.common import autocast_operands


class _Pretrained(PreTrainedModel):
    config: KdaHybridConfig
    config_class = KdaHybridConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _is_stateful = True
    _no_split_modules = ["KdaHybridLayer"]  # noqa: RUF012
    _keep_in_fp32_modules_strict = ["A_log", "dt_bias", "e_score_correction_bias"]  # noqa: RUF012

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """transformers' `init` functions pass over the tensors that were loaded."""
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Embedding | Router | Experts):
            for parameter in module.parameters(recurse=False):
                init.normal_(parameter, std=self.config.initializer_range)
        if isinstance(module, Reader | RMSNorm):
            for name, parameter in module.named_parameters():
                init.constant_(parameter, float(name != "query"))
        elif isinstance(module, Router):
            init.zeros_(module.e_score_correction_bias)
        elif isinstance(module, DeltaAttention):
            for tensor, values in module._initial_decay():
                init.copy_(tensor, values)

    def balance_experts(self) -> None:
        """Evens the experts' loads a little. Call it on every rank after each optimizer step.

        Each router counts its experts' tokens in training. This sums the counts over all ranks, and moves each expert's
        bias by `expert_bias_rate`: up if it had fewer tokens than the mean, and down if more.
        """
        if self.config.num_local_experts:
            balance([module for module in self.modules() if isinstance(module, Router)], self.config.expert_bias_rate)


class KdaHybridModel(_Pretrained):
    """The embedding, the layers and the final norm."""

    _can_offload = True

    def __init__(self, config: KdaHybridConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(KdaHybridLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = Reader(config, last=True)
        self.gradient_checkpointing = False
        self.post_init()

    def _past(self, cache: Cache | None) -> int | None:
        if cache is None:
            return None
        if self.gradient_checkpointing and self.training:
            raise ValueError("a cache is given under gradient checkpointing, which would update it twice; call eval()")
        return int(cache.get_seq_length((self.config.layer_types or []).index("full_attention")))

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """`position_ids`, `cu_seq_lens_q` or `seq_idx` mark packed documents. Positions have no other effect.

        Neither attention, the convolutions nor the state crosses between documents. Packed rows take padding only at
        their ends, and no cache. Otherwise `attention_mask` is `[batch, tokens]`, with padding on either side.

        With `sequence_group`, the arguments are this rank's share of each row.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if kwargs.get("output_attentions"):
            raise ValueError("output_attentions is set, but the fused layers never form their attention weights")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if x.dim() != 3 or not x.numel():
            raise ValueError(f"the input has shape {tuple(x.shape[:-1])}; it must be [batch, tokens], and not empty")
        cache = cache if past_key_values is None else past_key_values  # versions of transformers differ in the name
        if is_context_parallel():
            raise ValueError(f"PyTorch's context parallelism would not pass the delta rule's states; use {GROUP}=")
        group = split_rows.group_of(self, kwargs)[0] if GROUP in kwargs or split_rows.has_engine() else None
        sequences = find_sequences(x, attention_mask, position_ids, self._past(cache), kwargs, group)
        wanted = self.config.use_cache if use_cache is None else use_cache
        if cache is None and wanted and not self.training and sequences.bounds is sequences.pieces is None:
            cache = DynamicCache(config=self.config)

        states = [x] if kwargs.get("output_hidden_states", self.config.output_hidden_states) else None
        blocks, total = (autocast_operands(x)[0][None], None) if self.config.residual_block_layers else (None, x)
        with activations.offloading(self.layers) if OFFLOAD in self.__dict__ else nullcontext():
            for layer in self.layers:
                blocks, total = layer(blocks, total, sequences, cache)
                if states:
                    states.append(total)
        y = self.norm(blocks, total)[0]
        return BaseModelOutputWithPast(y, cache, (*states[:-1], y) if states else None)


class KdaHybridForCausalLM(_Pretrained, GenerationMixin):
    """With a head whose logits are lazy, as in a patched model, so that the loss never holds them all."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: KdaHybridConfig) -> None:
        super().__init__(config)
        self.model = KdaHybridModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        FusedForward(self.lm_head, HeadRecipe()).install("forward")
        self.loss_type = "ForCausalLM"
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        inputs = input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache, cache
        outputs = self.model(*inputs, **kwargs, return_dict=True)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(outputs.last_hidden_state[:, kept])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        cache = outputs.cache if hasattr(outputs, "cache") else outputs.past_key_values
        return CausalLMOutputWithPast(loss, logits, cache, outputs.hidden_states)


AutoConfig.register(KdaHybridConfig.model_type, KdaHybridConfig, exist_ok=True)
AutoModel.register(KdaHybridConfig, KdaHybridModel, exist_ok=True)
AutoModelForCausalLM.register(KdaHybridConfig, KdaHybridForCausalLM, exist_ok=True)
