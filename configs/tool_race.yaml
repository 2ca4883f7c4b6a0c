# The testbed's task on which tool calls buy accuracy: --config tool_race
model:
  name: "testbed:tool_race"
  environment_factory: crt_lightning.testbed.tool_race.Race
  compute_dtype: float32
  sampling: {max_tokens: 64}
data: {datasets: [tool_race], system_prompt: null, user_prompt: "{question}", val_size: 1024}
