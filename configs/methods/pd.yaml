# The paper's primal-dual ablation. It gives no constants, so these are ours.
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.baselines.PrimalDual
      init_args: {initial_multiplier: 1.0, step_size: 0.5, epsilon: 0.0}
