# LASER (2025). The target, half of Table 5's cap, is our choice.
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.baselines.Laser
      init_args: {target: 2048, bonus: 0.5}
