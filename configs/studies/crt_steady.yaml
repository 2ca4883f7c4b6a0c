# crt_steady against the baseline that studies/crt_plus found best on each task, at the same schedule.
config: [tiny]
seeds: [21, 22, 23, 24, 25]
by: difficulty
fit:
  trainer.max_steps: 60
  model.optimizer.lr: 2.0e-4
  model.optimizer.schedule: cosine
  data.val_size: 0
  data.guard_fraction: 0  # every method trains on the same rows
  export.every_n_steps: null
  checkpoints.every_n_steps: 30
  checkpoints.keep: 1
evaluate: {samples: 4, as_trained: true}
variants:
  crt_steady:
    fit: {model.reference_samples: 4}
  laser:
    fit: {trainer.callbacks.Laser.target: 40}
  o1_pruner:
    fit: {trainer.callbacks.O1Pruner.accuracy_weight: 8}
