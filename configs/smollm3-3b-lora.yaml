# A real reasoning model on one ordinary machine, with or without a GPU; see docs/scaling.md. It needs the `lora` extra.
# The method is crt_steady. The learning rate follows the rule of thumb for adapters, and is not tuned.
model:
  name: HuggingFaceTB/SmolLM3-3B
  group_size: 4
  reference_samples: 1
  reference_steps: 8
  val_samples: 1
  sampling: {max_tokens: 2048}
  lora: {rank: 8, alpha: 16}
  optimizer: {lr: 2.0e-5, schedule: cosine}
  update: {token_budget: 1024}
data:
  datasets: [gsm8k]
  batch_size: 8
  val_size: 64
trainer:
  max_steps: 100
  callbacks:
    - class_path: crt_lightning.callbacks.TokenPrice
      init_args: {price: 0.2}
    - class_path: crt_lightning.callbacks.AccuracyGuard
      init_args: {epsilon: 0.0, guard_by: null, damping: 3.0}
    - class_path: crt_lightning.callbacks.Rehearsal
      init_args: {weight: 0.05}
checkpoints: {every_n_steps: 1}
export: {every_n_steps: null}
