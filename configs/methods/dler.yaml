# DLER (2025). Groups with equal rewards are dropped, and not drawn again.
model:
  budget: 4000
  loss: {clip_low: 0.2, clip_high: 0.28, dual_clip: 10.0}
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.baselines.DLER
