# Every method on the testbed, with two tuning trials each.
# The 1.5B model's responses in training are some 50 times the testbed's, so token constants are scaled by about that.
config: [tiny]
seeds: [1, 2, 3]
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
    tune: [{trainer.callbacks.StageSwitch.window: 10}, {trainer.callbacks.StageSwitch.window: 20}]
  crt_tau_low: *window
  crt_tau_high: *window
  crt_no_freeze: *window
  crt_1s: &rate
    tune: [{model.optimizer.lr: 2.0e-4}, {model.optimizer.lr: 1.0e-4}]
  accuracy_only: *rate
  length_only: *rate
  pd:
    tune: [{trainer.callbacks.PrimalDual.initial_multiplier: 1}, {trainer.callbacks.PrimalDual.initial_multiplier: 3}]
  thinkprune_500:
    tune: [{model.budget: 10}, {model.budget: 20}]
  thinkprune_1k:
    tune: [{model.budget: 20}, {model.budget: 40}]
  dler:
    tune: [{model.budget: 80}, {model.budget: 40}]
  laser:
    tune: [{trainer.callbacks.Laser.target: 40}, {trainer.callbacks.Laser.target: 30}]
  shorter_better:
    tune: [{trainer.callbacks.ShorterBetter.beta: 0.05}, {trainer.callbacks.ShorterBetter.beta: 0.01}]
  o1_pruner:
    tune: [{trainer.callbacks.O1Pruner.accuracy_weight: 4}, {trainer.callbacks.O1Pruner.accuracy_weight: 8}]
  acpo:
    tune: [{trainer.callbacks.ACPO.length_weight: 0.2}, {trainer.callbacks.ACPO.length_weight: 0.5}]
  arora_zanette:
    tune: [{trainer.callbacks.AroraZanette.alpha: 0.1}, {trainer.callbacks.AroraZanette.alpha: 0.4}]
