# The paper's main run (its Table 5). It is meant for one GPU of 80 GB; see docs/scaling.md.
model:
  name: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
  group_size: 16
  sampling: {max_tokens: 4096, temperature: 0.6, top_p: 1.0}
  serving: {temperature: 0.6, top_p: 0.95, top_k: 0}  # the paper's for MBPP, the only evaluation that states one
  loss: {clip_low: 0.2, clip_high: 0.2}
  optimizer: {lr: 1.0e-6, betas: [0.9, 0.999], weight_decay: 0.01, max_grad_norm: 1.0}
  update: {token_budget: 16384, activation_checkpointing: true}
  sampler: {class_path: crt_lightning.sampling.VLLMSampler}
data:
  datasets: [gsm8k, math]
  batch_size: 128
  max_prompt_tokens: 2048
trainer:
  max_epochs: 1
  devices: auto
checkpoints: {every_n_steps: 5}
export: {every_n_steps: 10}
