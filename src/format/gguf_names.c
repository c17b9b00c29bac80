#include "format/gguf_names.h"

static const gguf_name global_names[] = {
    {"token_embd.", "model.embed_tokens."},
    {"output_norm.", "model.norm."},
    {"output.", "lm_head."},
    {0},
};

static const gguf_name mtp_names[] = {
    {"nextn.eh_proj.", "mtp.fc."},
    {"nextn.enorm.", "mtp.pre_fc_norm_embedding."},
    {"nextn.hnorm.", "mtp.pre_fc_norm_hidden."},
    {"nextn.shared_head_norm.", "mtp.norm."},
    {"nextn.embed_tokens.", "mtp.embed_tokens."},
    {"nextn.shared_head_head.", "mtp.lm_head."},
    {0},
};

static const gguf_name layer_names[] = {
    {"attn_norm.", "input_layernorm."},
    {"attn_q.", "self_attn.q_proj."},
    {"attn_k.", "self_attn.k_proj."},
    {"attn_v.", "self_attn.v_proj."},
    {"attn_output.", "self_attn.o_proj."},
    {"attn_q_norm.", "self_attn.q_norm."},
    {"attn_k_norm.", "self_attn.k_norm."},
    {"attn_qkv.", "linear_attn.in_proj_qkv."},
    {"attn_gate.", "linear_attn.in_proj_z."},
    {"ssm_beta.", "linear_attn.in_proj_b."},
    {"ssm_alpha.", "linear_attn.in_proj_a."},
    {"ssm_a", "linear_attn.decay"},
    {"ssm_dt.bias", "linear_attn.dt_bias"},
    {"ssm_conv1d.", "linear_attn.conv1d."},
    {"ssm_norm.", "linear_attn.norm."},
    {"ssm_out.", "linear_attn.out_proj."},
    {"ffn_norm.", "post_attention_layernorm."},
    {"post_attention_norm.", "post_attention_layernorm."},
    {"ffn_gate.", "mlp.gate_proj."},
    {"ffn_up.", "mlp.up_proj."},
    {"ffn_down.", "mlp.down_proj."},
    {"ffn_gate_inp.", "mlp.gate."},
    {"ffn_gate_exps.weight", "mlp.experts.gate_proj"},
    {"ffn_up_exps.weight", "mlp.experts.up_proj"},
    {"ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"},
    {"ffn_down_exps.weight", "mlp.experts.down_proj"},
    {"ffn_gate_inp_shexp.", "mlp.shared_expert_gate."},
    {"ffn_gate_shexp.", "mlp.shared_expert.gate_proj."},
    {"ffn_up_shexp.", "mlp.shared_expert.up_proj."},
    {"ffn_down_shexp.", "mlp.shared_expert.down_proj."},
    {0},
};

const gguf_names usual_gguf_names = {global_names, layer_names, mtp_names, "model.layers.", "mtp.layers."};

static const gguf_name deepseek_global_names[] = {
    {"token_embd.", "embed."},
    {"output_norm.", "norm."},
    {"output.", "head."},
    {"output_hc_fn.weight", "hc_head_fn"},
    {"output_hc_base.weight", "hc_head_base"},
    {"output_hc_scale.weight", "hc_head_scale"},
    {0},
};

/* In llama.cpp's file of a head, output_hc is the head's own. */
static const gguf_name deepseek_mtp_names[] = {
    {"nextn.eh_proj.", "mtp.0.eh_proj."},
    {"nextn.enorm.", "mtp.0.enorm."},
    {"nextn.hnorm.", "mtp.0.hnorm."},
    {"nextn.shared_head_norm.", "mtp.0.norm."},
    {"output_hc_fn.weight", "mtp.0.hc_head_fn"},
    {"output_hc_base.weight", "mtp.0.hc_head_base"},
    {"output_hc_scale.weight", "mtp.0.hc_head_scale"},
    {"hc_head_fn.weight", "mtp.0.hc_head_fn"},
    {"hc_head_base.weight", "mtp.0.hc_head_base"},
    {"hc_head_scale.weight", "mtp.0.hc_head_scale"},
    {0},
};

static const gguf_name deepseek_layer_names[] = {
    {"attn_norm.", "attn_norm."},
    {"attn_q_a.", "attn.wq_a."},
    {"attn_q_a_norm.", "attn.q_norm."},
    {"attn_q_b.", "attn.wq_b."},
    {"attn_kv.", "attn.wkv."},
    {"attn_kv_a_norm.", "attn.kv_norm."},
    {"attn_sinks.weight", "attn.attn_sink"},
    {"attn_output_a.", "attn.wo_a."},
    {"attn_output_b.", "attn.wo_b."},
    {"attn_compressor_kv.", "attn.compressor.wkv."},
    {"attn_compressor_gate.", "attn.compressor.wgate."},
    {"attn_compressor_ape.weight", "attn.compressor.ape"},
    {"attn_compressor_norm.", "attn.compressor.norm."},
    {"indexer_compressor_kv.", "attn.indexer.compressor.wkv."},
    {"indexer_compressor_gate.", "attn.indexer.compressor.wgate."},
    {"indexer_compressor_ape.weight", "attn.indexer.compressor.ape"},
    {"indexer_compressor_norm.", "attn.indexer.compressor.norm."},
    {"indexer.attn_q_b.", "attn.indexer.wq_b."},
    {"indexer.proj.", "attn.indexer.weights_proj."},
    {"hc_attn_fn.weight", "hc_attn_fn"},
    {"hc_attn_base.weight", "hc_attn_base"},
    {"hc_attn_scale.weight", "hc_attn_scale"},
    {"hc_ffn_fn.weight", "hc_ffn_fn"},
    {"hc_ffn_base.weight", "hc_ffn_base"},
    {"hc_ffn_scale.weight", "hc_ffn_scale"},
    {"ffn_norm.", "ffn_norm."},
    {"ffn_gate_inp.", "ffn.gate."},
    {"exp_probs_b.bias", "ffn.gate.bias"},
    {"ffn_gate_tid2eid.weight", "ffn.gate.tid2eid"},
    {"ffn_gate_exps.weight", "ffn.experts.w1"},
    {"ffn_gate_shexp.", "ffn.shared_experts.w1."},
    {"ffn_up_exps.weight", "ffn.experts.w3"},
    {"ffn_up_shexp.", "ffn.shared_experts.w3."},
    {"ffn_down_exps.weight", "ffn.experts.w2"},
    {"ffn_down_shexp.", "ffn.shared_experts.w2."},
    {0},
};

const gguf_names deepseek_gguf_names = {deepseek_global_names, deepseek_layer_names, deepseek_mtp_names, "layers.",
                                        "mtp."};
