"""A small model of any causal architecture, made by shrinking the sizes in its config."""

import inspect
import re

import pytest
import torch
import transformers as tf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.device import DEVICE
from tests.support.models import VOCABULARY

ARCHITECTURES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

# The first pattern that matches a whole-number setting gives its value.
SIZES = {
    r"(pad|padding)_(token_id|index)": 0,
    r"\w*_token_(id|index)": 1,
    r"\w*vocab_size\w*": VOCABULARY,
    r"first_k_dense_replace|n_group|topk_group|(mamba_)?n_groups|n_shared_experts": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(num_hidden|num|n|(en|de)coder|num_(en|de)coder)_(layers?|blocks)|depth": 4,
    r"rescale_every|num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|top_k": 2,
    r"\w*experts": 4,
    r"(mamba_n|mamba_num|n_mamba)_heads": 8,
    r"\w*heads?": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 4,
    r"\w*head_(dim|size)|\w*d_head|dim_head|d_kv|kv_channels|\w*_rank|\w*state_size|\w*d_state": 8,
    r"\w*chunk_size": 4,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|d_ssm)\w*|d_ff|dff|dim_ff|[nd]_inner": 64,
    r"\w*hidden_size\w*|n_embd|d_model|\w*emb(ed|edding)?_(proj_)?(dim|size)|lru_width": 32,
    r"max_position_embeddings|n_positions": 128,
}
MAX_WEIGHTS = 10_000_000


def small_config(kind, given=None):
    usual, changes = given or kind(), {}
    accepted = inspect.signature(kind.__init__).parameters
    for name, value in vars(usual).items():
        if isinstance(value, tf.PretrainedConfig):
            changes[name] = small_config(type(value), value).to_dict()
        elif type(value) is int and name in accepted and name != "chunk_size_feed_forward":
            sizes = (size for pattern, size in SIZES.items() if re.fullmatch(pattern, name))
            changes[name] = next(sizes, value)
    decoder = {"is_decoder": True} if "is_decoder" in vars(usual) else {}
    return kind(**changes | decoder)


def small_model(architecture):
    """Skips the test if the shrunken config makes no model, or still a large one."""
    try:
        config = small_config(tf.CONFIG_MAPPING[architecture])
        with torch.device("meta"):
            size = tf.AutoModelForCausalLM.from_config(config).num_parameters()
        if size > MAX_WEIGHTS:
            pytest.skip(f"It has {size:,} weights even so.")
        tf.set_seed(0)
        return tf.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(DEVICE).train()
    except Exception as error:
        pytest.skip(f"It cannot be built small: {error!r:.200}")
