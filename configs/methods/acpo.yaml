# ACPO's reward (Cheng et al., 2025), with no cold start.
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.baselines.ACPO
      init_args: {accuracy_weight: 1.0, length_weight: 0.2, thinking_weight: 0.1}
