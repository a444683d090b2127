# Attention in 8-bit integers, with the block sizes that trtllm-serve takes on an H100.
# On a CPU, visualgen's kernel picks its own scales.
attention_config:
  backend: TRTLLM
  quant_attention_config:
    qk_dtype: int8
    v_dtype: fp8
    q_block_size: 2
    k_block_size: 16
    v_block_size: 1
    smooth_k: true  # centre K before rounding it
