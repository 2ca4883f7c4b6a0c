checkpoints:
  every_n_steps: 1
  keep: null
data:
  batch_size: 4
  system_prompt: null
  train_files: problems.jsonl
  user_prompt: '{question}'
  val_fraction: 0.35
export:
  dtype: float32
model:
  compute_dtype: float32
  grader:
    init_args:
      allow_unclosed_reasoning: true
      answer_format: last_number
  group_size: 4
  lora:
    alpha: 2
    rank: 2
  name: model
  optimizer:
    lr: 0.01
  reference_cache: cache
  sampling:
    max_tokens: 8
    temperature: 0.8
  val_samples: 2
trainer:
  accelerator: cpu
  callbacks:
  - class_path: crt_lightning.callbacks.RectificationController
    init_args: {}
  - class_path: crt_lightning.callbacks.StageSwitch
    init_args:
      at_latest: 2
      window: 2
  - class_path: crt_lightning.callbacks.FreezeLengthStats
    init_args: {}
  default_root_dir: run
  logger: false
  max_steps: 4
