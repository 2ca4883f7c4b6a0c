# The default method. Tokens have a price, which is steered to hold the original model's accuracy.
model:
  reference_samples: 1
  reference_steps: 8
  optimizer: {schedule: cosine}
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.TokenPrice
      init_args: {price: 0.2}
    - class_path: crt_lightning.callbacks.AccuracyGuard
      init_args: {epsilon: 0.0, guard_by: null, damping: 3.0}
    - class_path: crt_lightning.callbacks.Rehearsal
      init_args: {weight: 0.05}
