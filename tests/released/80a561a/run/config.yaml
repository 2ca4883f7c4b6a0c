seed_everything: 0
model:
  name: /example/model
  group_size: 4
  reference_samples: null
  budget: null
  val_samples: 2
  reference_cache: cache
  compute_dtype: float32
  sampling:
    max_tokens: 8
    temperature: 0.8
    top_p: 1.0
  loss:
    clip_low: 0.2
    clip_high: 0.2
    dual_clip: 3.0
    kl_weight: 0.0
    entropy_weight: 0.0
    importance_cap: 2.0
  optimizer:
    lr: 0.01
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.01
    max_grad_norm: 1.0
    warmup_steps: 0
    schedule: constant
  update:
    mini_batch_size: null
    token_budget: 8192
    activation_checkpointing: false
  lora:
    rank: 2
    alpha: 2
    target_modules: null
  sampler:
    class_path: crt_lightning.sampling.TorchSampler
    init_args:
      cache_gib: null
      max_rows: 1024
  reference_sampler: null
  grader:
    class_path: crt_lightning.grading.MathGrader
    init_args:
      answer_format: last_number
      allow_unclosed_reasoning: true
      timeout: 5.0
      workers: null
      reasoning_tags:
      - <think>
      - </think>
  trust_remote_code: false
  warm_start: null
  serving:
    temperature: null
    top_p: null
  grader_patience: 300.0
  staleness: 0
  reference_steps: 1
data:
  datasets:
  - gsm8k
  - math
  root: null
  train_files: /example/problems.jsonl
  val_files: null
  question_column: null
  answer_column: null
  val_fraction: 0.35
  val_size: 256
  batch_size: 4
  max_prompt_tokens: 2048
  system_prompt: null
  budget_prompt: null
  user_prompt: '{question}'
  chat_template_kwargs: null
  date: '2026-12-30'
  reading_version: 2
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  logger: false
  callbacks:
  - class_path: crt_lightning.callbacks.RectificationController
    init_args:
      epsilon: 0.0
      delta: 0.0
      tau: 0.0
  - class_path: crt_lightning.callbacks.StageSwitch
    init_args:
      window: 2
      at_latest: 2
      wait_for_accuracy: false
  - class_path: crt_lightning.callbacks.FreezeLengthStats
    init_args:
      min_deviation: 0.1
  max_epochs: null
  max_steps: 4
  max_time: null
  val_check_interval: null
  deterministic: null
  profiler: null
  detect_anomaly: false
  plugins: null
  default_root_dir: /example/run
  rank_timeout: 10800.0
checkpoints:
  every_n_steps: 1
  keep: null
export:
  every_n_steps: null
  dtype: float32
samples:
  every_n_steps: 5
  problems: 4
progress:
  every_n_steps: 1
