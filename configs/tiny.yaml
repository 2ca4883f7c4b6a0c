# The testbed: the paper's method on a three-layer model that adds digits. It downloads nothing.
model:
  name: testbed:digit_sums
  group_size: 8
  compute_dtype: float32
  sampling: {max_tokens: 128, temperature: 1.0}
  optimizer: {lr: 1.0e-4}
  update: {token_budget: 2048}
data:
  datasets: [digit_sums]
  batch_size: 32
  val_size: 1024
  system_prompt: null
  user_prompt: "{question}"
trainer:
  max_steps: 116
  callbacks:  # methods/crt
    - class_path: crt_lightning.callbacks.RectificationController
      init_args: {epsilon: 0.0, delta: 0.0, tau: 0.0}
    - class_path: crt_lightning.callbacks.StageSwitch
      init_args: {window: 20, at_latest: null, wait_for_accuracy: false}
    - class_path: crt_lightning.callbacks.FreezeLengthStats
      init_args: {min_deviation: 0.1}
checkpoints: {every_n_steps: 5}
export: {every_n_steps: 10, dtype: float32}
