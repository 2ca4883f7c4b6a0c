# crt_plus against crt and each task's best baseline, on seeds that no tuning used. docs/results.md has the commands.
config: [tiny]
seeds: [11, 12, 13, 14, 15]
by: difficulty
fit:
  trainer.max_steps: 60
  model.optimizer.lr: 2.0e-4
  data.val_size: 0
  export.every_n_steps: null
  checkpoints.every_n_steps: 30
  checkpoints.keep: 1
evaluate: {samples: 4, temperature: 1.0, top_p: 1.0, max_tokens: 128}
variants:
  crt: &window
    fit: {trainer.callbacks.StageSwitch.window: 10}
  crt_plus: *window
  laser:
    fit: {trainer.callbacks.Laser.target: 40}
  o1_pruner:
    fit: {trainer.callbacks.O1Pruner.accuracy_weight: 8}
