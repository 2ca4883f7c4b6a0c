# The model learns when to close its thought, from a few hundred responses. If you then give trainer.max_steps above
# 8, the further steps are those of crt_steady.
model:
  reference_samples: 1
  reference_steps: 8
  optimizer: {schedule: cosine}
trainer:
  max_steps: auto
  max_epochs: null
  callbacks:
    - class_path: crt_lightning.callbacks.EarlyExits
      init_args: {price: 0.2, batches: 8, reading_steps: 2, learning_steps: 6, passes: 8.0, lr: null}
    - class_path: crt_lightning.callbacks.AccuracyGuard
      init_args: {epsilon: 0.0, guard_by: null, damping: 3.0}
    - class_path: crt_lightning.callbacks.Rehearsal
      init_args: {weight: 0.05}
