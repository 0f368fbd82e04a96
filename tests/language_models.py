"""Tiny language models of Transformers, and the loss that they give documents one by one."""

import torch
import transformers

SIZES = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 64),
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "intermediate_size", "ffn_dim", "decoder_ffn_dim"], 32),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_head", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "decoder_layers"], 4),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "rotary_dim", "mamba_d_state", "state_size"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim", "head_dim", "mamba_chunk_size", "chunk_size"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "mamba_d_head", "hidden_size_per_layer_input"], 8),
    **dict.fromkeys(["n_group", "topk_group", "n_groups", "first_k_dense_replace"], 1),
    "mamba_n_heads": 8,
    "num_kv_shared_layers": 0,
    "initializer_range": 0.3,
    "is_decoder": True,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}


def _shrunk(config):
    """The arguments that make a configuration tiny."""
    known = config.to_dict()
    sizes = {name: size for name, size in SIZES.items() if name in known or name in config.attribute_map}
    if "qk_rope_head_dim" in known:
        sizes.pop("head_dim", None)
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            sizes[name] = _shrunk(inner) | ({"model_type": inner.model_type} if inner.model_type else {})
    return sizes


def configuration(family, **more):
    kind = transformers.CONFIG_MAPPING[family]
    return kind(**_shrunk(kind()) | more)


def tiny(family="llama", **more):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(configuration(family, **more))


def examples(lengths=(9, 3, 14, 5, 2, 7, 11, 4, 6)):
    """Rows whose first third is a prompt."""
    tokens = [torch.randint(4, 50, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in lengths]
    return [{"input_ids": one, "labels": [-100] * (n := max(1, len(one) // 3)) + one[n:]} for one in tokens]


@torch.no_grad()
def loss_one_by_one(model, rows):
    total, count, _ = 0, 0, model.eval()
    for row in rows:
        logits, labels = (
            model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0],
            torch.tensor(row["labels"][1:]),
        )
        total += torch.nn.functional.cross_entropy(logits[:-1].float(), labels, reduction="sum")
        count += (labels != -100).sum()
    return float(total / count)


def with_flash_attention(model, monkeypatch):
    """Transformers' own way to flash attention, with plain attention in place of the two kernels."""

    def dense(q, k, v, softmax_scale=None, causal=True):
        heads_first = (x.transpose(-3, -2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(-3, -2)

    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=None, max_seqlen_k=None, softmax_scale=None, causal=True
    ):
        assert int(max_seqlen_q) == cu_seqlens_q.diff().max()
        return torch.cat(list(map(dense, *(x.split(cu_seqlens_q.diff().tolist()) for x in (q, k, v)))))

    flash = transformers.modeling_flash_attention_utils
    paged = [None] * hasattr(flash, "_flash_with_kvcache_fn")
    monkeypatch.setattr(
        flash, "_lazy_imports", lambda *_, **__: (dense, varlen, *paged, flash._pad_input, flash._unpad_input)
    )
    model.config._attn_implementation_internal = "flash_attention_2"
    return model
