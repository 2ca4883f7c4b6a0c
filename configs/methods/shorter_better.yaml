# ShorterBetter (Yi et al., 2025).
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.baselines.ShorterBetter
      init_args: {alpha: 2.0, beta: 0.001}
