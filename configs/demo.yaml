# A real model on two CPU cores: SmolLM2-135M-Instruct on one-step word problems.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  group_size: 8
  reference_samples: 4
  val_samples: 2
  sampling: {max_tokens: 144, temperature: 0.6}
  optimizer: {lr: 3.0e-5}
  update: {token_budget: 1024}
  grader:
    class_path: crt_lightning.grading.MathGrader
    init_args: {answer_format: last_number}  # this model seldom boxes its answer
data:
  datasets: [word_problems]
  batch_size: 4
  val_size: 48
  system_prompt: You solve maths problems.
  user_prompt: "{question}"
trainer:
  max_steps: 8
  callbacks:
    - class_path: crt_lightning.callbacks.RectificationController
      init_args: {epsilon: 0.1, delta: 0.0, tau: 0.0}  # accuracy on four problems is noisy
    - class_path: crt_lightning.callbacks.StageSwitch
      init_args: {window: 3, at_latest: 6, wait_for_accuracy: false}
    - class_path: crt_lightning.callbacks.FreezeLengthStats
      init_args: {min_deviation: 0.1}
samples: {every_n_steps: 1}
checkpoints: {keep: 1}
export: {every_n_steps: 4, dtype: float32}
