# The methods on the race, on seeds that neither design nor tuning used. docs/results.md has the commands.
config: [tiny, race]
seeds: [21, 22, 23, 24, 25]
by: difficulty
fit:
  data.val_size: 0
  export.every_n_steps: null
  checkpoints.keep: 1
evaluate: {samples: 1, as_trained: true}
variants:
  crt_steady:
    fit: {model.reference_samples: 4}
  crt_steady_3_points:
    method: crt_steady
    fit: {trainer.callbacks.AccuracyGuard.epsilon: 0.03, model.reference_samples: 4}
  crt_steady_by_difficulty:
    method: crt_steady
    fit: {trainer.callbacks.AccuracyGuard.guard_by: difficulty, model.reference_samples: 4}
  crt: &switch
    tune: [{trainer.callbacks.StageSwitch.window: 20}, {trainer.callbacks.StageSwitch.window: 100}]
  crt_plus: *switch
  fixed_price:
    tune: [{trainer.callbacks.TokenPrice.price: 0.1}, {trainer.callbacks.TokenPrice.price: 0.2}]
  pd:
    tune: [{trainer.callbacks.PrimalDual.initial_multiplier: 1}, {trainer.callbacks.PrimalDual.initial_multiplier: 3}]
  laser:
    tune: [{trainer.callbacks.Laser.target: 15}, {trainer.callbacks.Laser.target: 27}]
  dler:
    tune: [{model.budget: 31}, {model.budget: 39}]
  o1_pruner:
    tune: [{trainer.callbacks.O1Pruner.accuracy_weight: 8}, {trainer.callbacks.O1Pruner.accuracy_weight: 16}]
