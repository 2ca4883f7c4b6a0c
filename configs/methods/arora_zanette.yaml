# Arora and Zanette (2025).
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.baselines.AroraZanette
      init_args: {alpha: 0.1}
