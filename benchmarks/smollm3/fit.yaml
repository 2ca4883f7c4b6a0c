# The study's run, after methods/crt_exits: a small one, for two cores. smollm3.py gives the model, data and prompts.
model:
  lora: {rank: 32, top_blocks: 4}
  sampling: {max_tokens: 1536}
  update: {token_budget: 2048}
data:
  batch_size: 48
  val_size: 0
trainer:
  callbacks:
    - class_path: crt_lightning.callbacks.EarlyExits
      init_args: {price: 0.2, batches: 1, learning_steps: 2, passes: 5.0}
    - class_path: crt_lightning.callbacks.AccuracyGuard
checkpoints: {every_n_steps: 1}
