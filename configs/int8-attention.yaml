# Attention in 8-bit integers. On a CPU this runs on visualgen's own kernel, which picks its own
# scales; the block sizes are those that trtllm-serve takes on an H100.
attention_config:
  backend: TRTLLM
  quant_attention_config:
    qk_dtype: int8
    v_dtype: fp8
    q_block_size: 2
    k_block_size: 16
    v_block_size: 1
    smooth_k: true  # centre K before rounding it
