# Skip the faint blocks of attention, by SOL on the INT8 kernel.
# It needs no training, and pays from some thousands of tokens.
attention_config:
  backend: TRTLLM
  quant_attention_config: {qk_dtype: int8, q_block_size: 2, k_block_size: 16, v_block_size: 1, smooth_k: true}
  sparse_attention_config:
    algorithm: sol_attn
    tau: 1.0  # higher skips more
    disabled_until_timestep: 0.95  # the noisiest steps lay the scene out, so they stay dense
    dense_layers: [0]
