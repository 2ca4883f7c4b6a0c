# crt_steady on the race with its default of one reference response. docs/results.md has the command.
config: [tiny, race]
seeds: [21, 22, 23, 24, 25]
by: difficulty
fit:
  data.val_size: 0
  export.every_n_steps: null
  checkpoints.keep: 1
evaluate: {samples: 1, as_trained: true}
variants:
  crt_steady: {}
  crt_steady_stale:
    method: crt_steady
    fit: {model.staleness: 1}
  crt_steady_by_difficulty:
    method: crt_steady
    fit: {trainer.callbacks.AccuracyGuard.guard_by: difficulty}
