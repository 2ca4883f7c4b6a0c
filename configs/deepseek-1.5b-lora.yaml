# The paper's main run with adapters, calculated to fit one GPU of 24 GB; see docs/scaling.md.
# It needs the `vllm` and `lora` extras. The learning rate follows the rule of thumb for adapters, and is not tuned.
model:
  name: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
  group_size: 16
  sampling: {max_tokens: 4096, temperature: 0.6, top_p: 1.0}
  serving: {temperature: 0.6, top_p: 0.95, top_k: 0}  # the paper's for MBPP, the only evaluation that states one
  loss: {clip_low: 0.2, clip_high: 0.2}
  lora: {rank: 32, alpha: 32}
  optimizer: {lr: 1.0e-5, betas: [0.9, 0.999], weight_decay: 0.01, max_grad_norm: 1.0, schedule: constant}
  update: {token_budget: 8192, activation_checkpointing: true}
  sampler: {class_path: crt_lightning.sampling.VLLMSampler}
data:
  datasets: [gsm8k, math]
  batch_size: 128
  max_prompt_tokens: 2048
trainer:
  max_epochs: 1
  devices: auto
  callbacks:  # methods/crt
    - class_path: crt_lightning.callbacks.RectificationController
      init_args: {epsilon: 0.0, delta: 0.0, tau: 0.0}
    - class_path: crt_lightning.callbacks.StageSwitch
      init_args: {window: 20, at_latest: null, wait_for_accuracy: false}
    - class_path: crt_lightning.callbacks.FreezeLengthStats
      init_args: {min_deviation: 0.1}
checkpoints: {every_n_steps: 5}
export: {every_n_steps: 10}
